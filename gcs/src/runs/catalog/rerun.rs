//! A new run's spec, from an old run's record.

use itertools::Itertools;
use muster_common::{RunId, text};
use muster_proto::Word;
use muster_proto::v1::{RerunRequest, RunSpec, RunState, Submitter};
use tonic::Status;

use super::lookup::Catalog;
use crate::runs::run::{Input, Run, Spec, change};

impl Catalog {
    pub fn spec_for_rerun(
        &self,
        old: Run,
        request: RerunRequest,
        (submitter, submitted_by): (Submitter, String),
    ) -> Result<Spec, Status> {
        if request.failed_only && !old.state().is_final() && old.array.is_none() {
            let refusal =
                format!("run {:.8} has not ended, so more of it may yet fail: wait for it, or cancel it", old.id);
            return Err(Status::failed_precondition(refusal));
        }
        let input = match (&old.array, request.failed_only) {
            (Some(_), true) => Some(self.unsuccessful_tasks(&old)?.into()),
            (Some(_), false) => Some(self.input(&old)?),
            (None, true) if old.state() == RunState::Succeeded => return Err(nothing_failed(&old)),
            (None, _) => None,
        };
        let mut env = old.env.as_deref().cloned().unwrap_or_default();
        env.extend(request.env);
        let missing = old.variables.iter().filter(|name| !env.contains_key(*name)).map(|name| text::excerpt(name));
        let missing = Vec::from_iter(missing).join(", ");
        if !missing.is_empty() {
            return Err(Status::failed_precondition(format!(
                "the values of its variables were erased when it ended; give them again with --env: {missing}"
            )));
        }
        let after = if request.after.is_empty() { self.still_awaited(&old)? } else { request.after };
        let owner = if request.owner.is_empty() { old.spec.owner.clone() } else { request.owner };
        let after_any =
            if request.after_any.is_empty() { self.unfinished_among(&old.spec.after_any)? } else { request.after_any };
        let mut spec = RunSpec { env, after, after_any, owner, submitted_by, attached: false, ..(*old.spec).clone() };
        spec.set_submitter(submitter);
        if request.failed_only && old.array.is_some() {
            spec.completes = old.id.to_string();
        }
        (spec.tools, spec.on_drained) =
            (old.tools.as_deref().cloned(), spec.on_drained && submitter != Submitter::User);
        change::apply(request.change.unwrap_or_default(), &mut spec)?;
        Ok(Spec::with_input(spec, input)?)
    }

    fn unsuccessful_tasks(&self, run: &Run) -> Result<Input, Status> {
        let input = self.input(run)?;
        // Of an array that is still going, the tasks without a result may yet succeed.
        let mut indexes = if run.state().is_final() { input.indexes().clone() } else { Default::default() };
        for result in self.results_from(run, None, 0)? {
            match result? {
                (_, task) if task.state() == RunState::Succeeded => indexes.remove(task.index),
                (_, task) => indexes.insert(task.index),
            };
        }
        if indexes.is_empty() { Err(nothing_failed(run)) } else { Ok(input.only(indexes, self.format)) }
    }

    fn unfinished_among(&self, ids: &[String]) -> Result<Vec<String>, Status> {
        let known: Vec<_> = ids.iter().map(|id| self.get(RunId::from_hex(id)?)).try_collect()?;
        Ok(known.into_iter().flatten().filter(|run| !run.state().is_final()).map(|run| run.id.to_string()).collect())
    }

    /// Those of its dependencies that have not ended.
    fn still_awaited(&self, run: &Run) -> Result<Vec<String>, Status> {
        let known: Vec<_> = run.spec.after.iter().map(|id| self.get(RunId::from_hex(id)?)).try_collect()?;
        let unsuccessful = known.into_iter().flatten().filter(|awaited| awaited.state() != RunState::Succeeded);
        let ids = unsuccessful.map(|awaited| match awaited.state() {
            state if state.is_final() => Err(Status::failed_precondition(format!(
                "it comes after run {:.8}, which ended as {}: rerun that first, and give its new id with --after",
                awaited.id,
                state.word()
            ))),
            _ => Ok(awaited.id.to_string()),
        });
        ids.collect()
    }
}

fn nothing_failed(run: &Run) -> Status {
    Status::failed_precondition(format!("nothing of run {:.8} has failed", run.id))
}
