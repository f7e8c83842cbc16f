//! What a client asks to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::{CPU, GPU};
use muster_common::{Gpus, Invalid, Resources, RunId, Selector, require, signals, text};
use muster_proto::v1::{Cause, RunSpec, RunState, Strategy, Submitter, Tools};
use prost::Message;

use super::input::{Input, shortened};

const MAX_SPEC_BYTES: usize = 256 << 10;
const MAX_REPLICAS: u32 = 4096;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_PRIORITY: i32 = 1_000_000;
/// Above anything that a user can give, so that an admin's run can always go first.
const MAX_PRIORITY_OF_ADMINS: i32 = 2 * MAX_PRIORITY;
/// Of a warning, and of a grace. Whoever preempts the run waits for both.
pub const MAX_NOTICE: Duration = Duration::from_hours(1);

/// A request with its defaults filled in.
pub struct Spec {
    /// Without the environment, which may hold secrets.
    pub(crate) shown: Arc<RunSpec>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) tools: Option<Tools>,
    pub(crate) input: Option<Arc<Input>>,
    pub(crate) dependencies: Vec<Dependency>,
}

/// A run that another must wait for, as it was last seen.
#[derive(Clone, Copy)]
pub struct Dependency {
    pub id: RunId,
    pub state: RunState,
}

impl Spec {
    /// Applies the rules of admission. For an array, it takes time in proportion to the lines.
    pub fn parse(mut spec: RunSpec) -> Result<Self, Invalid> {
        let Some(array) = &mut spec.array else { return Self::with_input(spec, None) };
        require!(array.indexes.len() <= MAX_SPEC_BYTES, "a list of indexes can have at most 256 KiB");
        let input = Input::parse(array)?;
        let typed = shortened(std::mem::take(&mut array.indexes).trim());
        array.lines = String::new();
        let mut parsed = Self::with_input(spec, Some(Arc::new(input)))?;
        if !typed.is_empty() {
            Arc::make_mut(&mut parsed.shown).array.get_or_insert_default().indexes = typed;
        }
        Ok(parsed)
    }

    pub(crate) fn with_input(mut spec: RunSpec, input: Option<Arc<Input>>) -> Result<Self, Invalid> {
        if let Some(input) = &input {
            spec.array.get_or_insert_default().indexes = input.summary();
            spec.attached = false;
        }
        require!(
            spec.after.len() + spec.after_any.len() <= MAX_DEPENDENCIES,
            "a run can come after at most {MAX_DEPENDENCIES} others"
        );
        require!(spec.command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        let all_variables = || spec.env.iter().chain(spec.tools.iter().flat_map(|tools| &tools.variables));
        let variables = all_variables().flat_map(|(name, value)| [name, value]);
        let has_nul = spec
            .command
            .iter()
            .chain(variables)
            .chain([&spec.caller_dir])
            .chain(spec.terminal.as_ref().map(|terminal| &terminal.kind))
            .any(|text| text.contains('\0'));
        require!(!has_nul, "a command and its environment cannot hold a NUL");
        let is_variable = |name: &String| !name.is_empty() && !name.contains('=');
        require!(
            all_variables().all(|(name, _)| is_variable(name)),
            "the name of an environment variable cannot be empty or hold `=`"
        );
        require!(
            all_variables().all(|(name, _)| name != "CUDA_VISIBLE_DEVICES"),
            "CUDA_VISIBLE_DEVICES names the GPUs that the run is granted, so it cannot be set: ask with --gpus"
        );
        settle_request(&mut spec)?;
        check_priority(spec.priority, spec.submitter() != Submitter::User)?;
        Ok(Self { input, ..Self::admitted(spec) })
    }

    /// `find` looks a run up as the client named it. Names give way to ids, since a name can come to mean another run.
    pub fn find_dependencies<E>(&mut self, find: impl Fn(&str) -> Result<Dependency, E>) -> Result<(), E> {
        let RunSpec { after, after_any, .. } = Arc::make_mut(&mut self.shown);
        let mut all = BTreeMap::new();
        for references in [after, after_any] {
            let found = references.iter().map(|it| find(it).map(|run| (run.id, run)));
            let found = found.collect::<Result<BTreeMap<_, _>, _>>()?;
            *references = found.keys().map(RunId::to_string).collect();
            all.extend(found);
        }
        self.dependencies = all.into_values().collect();
        Ok(())
    }

    /// Cannot fail: what some release admitted is not judged again.
    pub(crate) fn admitted(mut spec: RunSpec) -> Self {
        let (env, tools) = (std::mem::take(&mut spec.env), spec.tools.take());
        Self { env, tools, shown: Arc::new(spec), input: None, dependencies: Vec::new() }
    }
}

/// Checks all that can be changed later, but for the priority, and fills in its defaults.
pub(super) fn settle_request(spec: &mut RunSpec) -> Result<(), Invalid> {
    let is_array = spec.array.is_some();
    require!(!is_array || spec.replicas.is_none(), "an array's tasks start one by one, so it cannot have replicas");
    require!(spec.encoded_len() <= MAX_SPEC_BYTES, "a command and its environment can have at most 256 KiB");
    require!(!spec.cwd.contains('\0') && !spec.output.contains('\0'), "a path cannot hold a NUL");
    check_output(&spec.output, is_array)?;
    let names = [
        ("a run's name", &spec.name),
        ("an owner's name", &spec.owner),
        ("a node's name", &spec.node),
        ("a label's key", &spec.same),
    ];
    names.into_iter().filter(|(_, name)| !name.is_empty()).try_for_each(|(what, name)| text::check_name(what, name))?;
    check_input(spec, is_array)?;
    check_interruptions(spec)?;
    let replicas = spec.replicas.unwrap_or(1);
    require!((1..=MAX_REPLICAS).contains(&replicas), "a run has from 1 to {MAX_REPLICAS} replicas, not {replicas}");
    require!(spec.same.is_empty() || !is_array, "--same keeps a gang together, and an array has none");
    require!(!spec.on_drained || !spec.node.is_empty(), "--on-drained needs --node");
    require!(!spec.on_drained || replicas == 1, "--on-drained is for one command or an array, not a gang");
    require!(Strategy::try_from(spec.strategy).is_ok(), "there is no strategy {}", spec.strategy);
    if spec.strategy() == Strategy::Unspecified {
        spec.set_strategy(Strategy::Pack);
    }
    spec.resources.entry(CPU.into()).or_insert(1.0);
    Gpus::check_demand(Resources::parse(spec.resources.clone())?.get(GPU))?;
    Selector::parse(&spec.labels).map(drop)
}

pub(super) fn check_priority(priority: i32, is_admin: bool) -> Result<(), Invalid> {
    let highest = if is_admin { MAX_PRIORITY_OF_ADMINS } else { MAX_PRIORITY };
    require!((-MAX_PRIORITY..=highest).contains(&priority), "a priority is from -{MAX_PRIORITY} to {highest}");
    Ok(())
}

/// Whether a GCS of release 0.2.0 would take it to mean something else.
pub fn needs_format_3(spec: &RunSpec) -> bool {
    let RunSpec { warning, grace_ms, retry_on, preemptible, after_any, same, on_drained, .. } = spec;
    warning.is_some()
        || grace_ms.is_some()
        || *preemptible
        || *on_drained
        || retry_on.len() + after_any.len() + same.len() > 0
}

fn check_interruptions(spec: &RunSpec) -> Result<(), Invalid> {
    let longest = text::span(MAX_NOTICE);
    require!(Duration::from_millis(spec.grace_ms()) <= MAX_NOTICE, "a grace can be at most {longest}");
    if let Some(warning) = spec.warning {
        let (name, before) = (signals::name(warning.signal), Duration::from_millis(warning.before_ms));
        require!(signals::can_be_handled(warning.signal), "no program can handle signal {name}, so it is no warning");
        require!(before <= MAX_NOTICE, "a warning can come at most {longest} ahead");
        if let Some(limit) = spec.time_limit_ms.map(Duration::from_millis) {
            let (ahead, within) = (text::span(before), text::span(limit));
            require!(before < limit, "a warning {ahead} ahead does not fit within a time limit of {within}");
        }
    }
    let can_be_retried =
        |cause: &i32| matches!(Cause::try_from(*cause), Ok(Cause::Lost | Cause::Failure | Cause::TimeLimit));
    require!(spec.retry_on.iter().all(can_be_retried), "--retry-on takes lost, failure and time-limit");
    require!(spec.retry_on.is_empty() || spec.retries > 0, "--retry-on needs --retries, which says how often");
    Ok(())
}

fn check_input(spec: &RunSpec, is_array: bool) -> Result<(), Invalid> {
    let flag = match (spec.stdin, &spec.terminal) {
        (_, Some(_)) => "--tty",
        (true, None) => "--stdin",
        (false, None) => return Ok(()),
    };
    require!(
        !is_array && spec.replicas.is_none_or(|count| count == 1),
        "{flag} feeds one command, not an array or a gang"
    );
    require!(spec.retries == 0, "{flag} cannot go with --retries, since input cannot be read twice");
    require!(!spec.preemptible, "{flag} cannot go with --preemptible, since input cannot be read twice");
    require!(spec.attached, "{flag} needs a client that stays attached, so the run can be neither detached nor rerun");
    require!(spec.terminal.is_none() || spec.output.is_empty(), "--tty cannot go with --output");
    Ok(())
}

/// A placeholder that is not filled in would have all runs share one file.
fn check_output(path: &str, is_array: bool) -> Result<(), Invalid> {
    require!(is_array || !path.contains("{task}"), "the output's path has {{task}}, but the run is not an array");
    let rest =
        ["{run}", "{task}", "{rank}", "{attempt}"].iter().fold(path.to_owned(), |path, name| path.replace(name, ""));
    let has_another = rest.contains('{') || ["%j", "%A", "%a", "%t", "%x"].iter().any(|slurms| rest.contains(slurms));
    require!(
        !has_another,
        "the output's path can have {{run}}, {{task}}, {{rank}} and {{attempt}}, and no other placeholder"
    );
    require!(!path.ends_with('/'), "the output's path must name a file, as in {}{{run}}.log", text::excerpt(path));
    Ok(())
}
