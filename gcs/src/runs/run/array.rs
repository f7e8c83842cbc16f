//! What a run shows of its tasks.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::Word;
use muster_proto::store::ProgressRecord;
use muster_proto::v1::RunState;

use super::input::Input;

/// The part of a run that only an array has.
#[derive(Clone)]
pub struct Array {
    /// `None` once it has ended, when the history has it.
    pub input: Option<Arc<Input>>,
    pub progress: ProgressRecord,
}

impl Array {
    pub fn new(input: Arc<Input>) -> Self {
        Self { progress: ProgressRecord { total: input.len(), ..ProgressRecord::default() }, input: Some(input) }
    }

    pub fn input(&self) -> &Input {
        self.input.as_ref().expect("an unfinished array has its input")
    }

    /// Tasks that have no result take the `state` of a run that has ended.
    pub fn counts(&self, state: RunState) -> BTreeMap<String, u64> {
        let ProgressRecord { total, running, succeeded, failed, lost, cancelled, .. } = self.progress;
        let rest = total.saturating_sub(running + succeeded + failed + lost + cancelled);
        let counts = [
            (RunState::Pending, 0),
            (RunState::Running, running),
            (RunState::Succeeded, succeeded),
            (RunState::Failed, failed),
            (RunState::Lost, lost),
            (if state.is_final() { state } else { RunState::Pending }, rest),
        ];
        let mut by_word = BTreeMap::new();
        let counts = counts.into_iter().chain((cancelled > 0).then_some((RunState::Cancelled, cancelled)));
        counts.for_each(|(state, count)| *by_word.entry(state.word()).or_default() += u64::from(count));
        by_word
    }
}
