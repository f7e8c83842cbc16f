//! Ray's ids.

use std::collections::BTreeSet;

pub use muster_common::NodeId;
use muster_common::id::Id;

pub type ClusterId = Id<28, 'c'>;
pub type WorkerId = Id<28, 'w'>;
/// A subscriber is a node, a worker, or neither.
pub type SubscriberId = Id<28, 's'>;
pub type JobId = Id<4, 'j'>;
pub type ActorId = Id<16, 'a'>;
pub type GroupId = Id<18, 'g'>;
pub type TaskId = Id<24, 't'>;
pub type LeaseId = Id<32, 'l'>;

/// Every node has this label, with its id in hex.
pub const NODE_ID_LABEL: &str = "ray.io/node-id";

/// An actor's id ends in its job's.
pub fn job_of(actor: &ActorId) -> JobId {
    let [.., a, b, c, d] = actor.0;
    Id([a, b, c, d])
}

/// The second halves of the pairs in an index that start with `first`.
pub fn under<K: Ord + Copy, const LEN: usize, const KIND: char>(
    index: &BTreeSet<(K, Id<LEN, KIND>)>,
    first: K,
) -> Vec<Id<LEN, KIND>> {
    index.range((first, Id::MIN)..=(first, Id::NIL)).map(|(_, id)| *id).collect()
}
