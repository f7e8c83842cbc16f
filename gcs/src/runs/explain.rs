//! `muster why`, for a run.

use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{Explanation, Verdict};

use super::run::Stage;
use super::{Run, Runs};
use crate::machine::Driver;
use crate::nodes::Members;

/// `run` is as it is stored. Only the copying of its wait holds up a turn.
pub fn explain(run: &Run, machine: &Driver<Runs>, members: &Members) -> Explanation {
    let settled = |summary: String| Explanation::plain(Verdict::NotWaiting, summary);
    let explanation = match run.stage {
        Stage::Waiting => {
            let runs = machine.latest();
            let is_queued = runs.runs.get(&run.id).is_some_and(|latest| runs.is_queued(latest));
            let wait = is_queued.then(|| runs.scheduler.wait_of(run.seq, &run.shape));
            drop(runs);
            wait.map_or_else(Explanation::reserving, |wait| wait.explain(members))
        }
        Stage::Held => settled(format!("it is held: {}", run.message)),
        Stage::Running if !run.is_stuck => settled("it is running".into()),
        Stage::Running | Stage::Stopping(_) => settled(format!("it is being stopped: {}", run.cause())),
        Stage::Finished(state) => settled(format!("it has ended: {}; {}", state.word(), run.cause())),
    };
    let command = text::clipped(&run.spec.command.join(" "), 200).to_owned();
    Explanation { command, ..explanation.about(run.id, "run", &run.spec.name) }
}
