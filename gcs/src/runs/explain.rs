//! `muster why`, for a run.

use muster_common::{Time, text};
use muster_proto::Word;
use muster_proto::v1::{Explanation, Verdict};

use super::machine::Runs;
use super::run::{Run, Stage};
use crate::machine::Driver;
use crate::nodes::NodeList;

/// `run` is as it is stored. Only the copying of its wait holds up a turn.
pub fn explain(run: &Run, machine: &Driver<Runs>, node_list: &NodeList, now: Time) -> Explanation {
    let settled = |summary: String| Explanation::plain(Verdict::NotWaiting, summary);
    let wait = || machine.latest().wait_of(&run.id, now);
    let stored = machine.stored();
    let name = |id| stored.runs.rows.get_any(&id).map_or_else(|| format!("run {id:.8}"), Run::mention);
    let explanation = match run.stage {
        Stage::Running if run.out_of_touch.is_some() => settled(format!("it was running, but {}", run.cause())),
        Stage::Waiting if !run.waiting_for.is_empty() => Explanation::plain(Verdict::Busy, run.cause()),
        Stage::Waiting if let Some(at) = run.attempts.resumes_at => {
            let (failures, pause) = (run.attempts.quick_failures, text::span(at - now));
            Explanation::plain(
                Verdict::Busy,
                format!("its last {failures} attempts failed at once, so the next waits for {pause}"),
            )
        }
        Stage::Waiting if !run.spec.node.is_empty() && node_list.live_named(&run.spec.node).next().is_none() => {
            let summary = format!("no live node is named {}; `muster nodes` lists the names for --node", run.spec.node);
            Explanation::plain(Verdict::Never, summary)
        }
        Stage::Waiting => wait().map_or_else(Explanation::reserving, |wait| wait.explain(node_list, name)),
        Stage::Running if run.array.is_some() && !run.is_stuck => {
            let running = run.array().progress.running;
            let is_running = format!("it is running {}", text::count(running as usize, "task"));
            match wait().map(|wait| wait.explain(node_list, name)) {
                Some(next) => settled(format!("{is_running}; for the next, {}", next.summary)),
                None if run.max_parallel() == Some(running) => settled(format!("{is_running}, its --max-parallel")),
                None => settled(is_running),
            }
        }
        Stage::Held => settled(format!("it is held: {}", run.message)),
        Stage::Running if !run.is_stuck => settled("it is running".into()),
        Stage::Running | Stage::Stopping(_) => settled(format!("it is being stopped: {}", run.cause())),
        Stage::Finished(state) => settled(format!("it has ended: {}; {}", state.word(), run.cause())),
    };
    let explanation = match &*run.avoided {
        [first, others @ ..] if !run.state().is_final() => {
            let and_others = if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
            let summary =
                format!("{}; it is kept off {}{and_others}: {}", explanation.summary, first.site(), first.cause);
            Explanation { summary, ..explanation }
        }
        _ => explanation,
    };
    let command = text::clipped(&text::quoted(run.spec.typed_command()), 200).to_owned();
    Explanation { command, ..explanation.about(run.id, "run", &run.spec.name) }
}
