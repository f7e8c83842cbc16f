//! How many actors of each class are in each state. The dead go on counting after their records are forgotten.

use imbl::OrdMap;
use muster_common::text;
use muster_proto::ray::ActorTableData;
use muster_proto::ray::actor_table_data::ActorState;

use crate::state::tables::StateCounts;

/// Each is five series in Prometheus. Further ones are counted together, under the empty name.
const MAX_CLASSES: usize = 1000;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Default)]
pub struct ClassCounts(OrdMap<String, StateCounts>);

impl ClassCounts {
    /// For an actor that is new, or has changed from the state that it `was` in.
    pub fn count(&mut self, actor: &ActorTableData, was: Option<ActorState>) {
        let class = text::clipped(&actor.class_name, MAX_NAME_BYTES);
        let class = if self.0.len() < MAX_CLASSES || self.0.contains_key(class) { class } else { "" };
        let counts = match self.0.get_mut(class) {
            Some(counts) => counts,
            None => self.0.entry(class.to_owned()).or_default(),
        };
        was.into_iter().for_each(|state| counts.remove(state));
        counts.add(actor.state());
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, ActorState, usize)> {
        self.0.iter().flat_map(|(class, counts)| {
            counts.with_history(ActorState::Dead, 0).map(move |(state, count)| (class.as_str(), state, count))
        })
    }
}
