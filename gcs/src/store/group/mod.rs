//! The embedded store, replicated among three or five GCSs by openraft.
//!
//! What is replicated is the journal's batches, not the inputs that led to them, so only the leader runs the state
//! machines. A member that wins an election starts them on its own store, as after a restart. Their memory cannot be
//! taken back, so one that is deposed starts its process anew.
//!
//! **The leader lease.** A member that has heard from a leader votes for no other until the lease has passed. So a leader that
//! a majority answered knows that it is the only one for that long from when it asked, and serves only meanwhile.
//!
//! Raft has a thread of its own, so that no turn, however long, delays a heartbeat.

mod forming;
mod health;
mod leading;
mod lease;
mod log;
mod member;
mod member_store;
mod network;
mod proposer;
mod reach;
mod recovery;
mod roster;
mod service;
mod starting;
#[cfg(test)]
mod tests;
mod timing;
mod types;
mod upgrading;
mod upkeep;

pub use lease::parse_leader_lease;
pub(super) use member::{ADVICE_IF_DAMAGED, is_members_directory};
pub use member::{Introductions, Member, Preference};
pub use reach::{Misses, REACH_SAMPLE, compare_reach};
pub use recovery::recover;
pub use service::{PEER_SERVICE, route};
