//! Changing what a run asks for.

use muster_common::{Invalid, require, text};
use muster_proto::v1::{RunSpec, SpecChange, Submitter};

use super::spec::{check_priority, settle_request};

/// All others decide where or how it starts.
const OPEN_ONCE_STARTED: [&str; 4] = ["time_limit_ms", "priority", "max_parallel", "name"];

/// Sets the fields that the `change` names. The result has yet to be checked.
pub fn apply(change: SpecChange, spec: &mut RunSpec) -> Result<(), Invalid> {
    let new = change.values.unwrap_or_default();
    for field in &change.fields {
        match field.as_str() {
            "name" => spec.name.clone_from(&new.name),
            "node" => spec.node.clone_from(&new.node),
            "priority" => spec.priority = new.priority,
            "replicas" => spec.replicas = new.replicas,
            "strategy" => spec.strategy = new.strategy,
            "cwd" => {
                // It would count from where the run was first submitted, which is not where this caller is.
                require!(new.cwd.starts_with(['/', '~']), "a new working directory must be a whole path");
                spec.cwd.clone_from(&new.cwd);
            }
            "output" => spec.output.clone_from(&new.output),
            "deadline_ms" => spec.deadline_ms = new.deadline_ms,
            "time_limit_ms" => spec.time_limit_ms = new.time_limit_ms,
            "retries" => spec.retries = new.retries,
            "retry_on" => spec.retry_on.clone_from(&new.retry_on),
            "lost_after_ms" => spec.lost_after_ms = new.lost_after_ms,
            "warning" => spec.warning = new.warning,
            "grace_ms" => spec.grace_ms = new.grace_ms,
            "preemptible" => spec.preemptible = new.preemptible,
            "same" => spec.same.clone_from(&new.same),
            "max_parallel" => {
                let array = spec.array.as_mut().ok_or(Invalid("--max-parallel is only for an array".into()))?;
                array.max_parallel = new.array.as_ref().map_or(0, |array| array.max_parallel);
            }
            other => return Err(Invalid(format!("a run's {} cannot be changed", text::excerpt(other)))),
        }
    }
    spec.resources.extend(new.resources);
    spec.labels.extend(new.labels);
    Ok(())
}

/// The spec of an unfinished run after an update, by the rules of admission.
pub fn updated(old: &RunSpec, change: SpecChange, has_started: bool, is_by_admin: bool) -> Result<RunSpec, Invalid> {
    let sets_maps = change.values.as_ref().is_some_and(|new| !new.resources.is_empty() || !new.labels.is_empty());
    require!(sets_maps || !change.fields.is_empty(), "nothing is changed: give a flag, such as --time-limit");
    require!(
        !has_started || (!sets_maps && change.fields.iter().all(|field| OPEN_ONCE_STARTED.contains(&field.as_str()))),
        "it has started, so only its time limit, priority, name and --max-parallel can change; see `muster rerun`"
    );
    let mut new = old.clone();
    apply(change, &mut new)?;
    settle_request(&mut new)?;
    if new.priority != old.priority {
        check_priority(new.priority, is_by_admin)?;
    }
    // What an admin submitted may run as an account whose files are not its owner's to name.
    if !is_by_admin && (&new.cwd, &new.output) != (&old.cwd, &old.output) {
        new.set_submitter(Submitter::User);
    }
    require!(
        is_by_admin || !new.on_drained || new.node == old.node,
        "only an admin may move a run that has --on-drained"
    );
    Ok(new)
}
