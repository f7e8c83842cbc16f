//! A cluster with several heads, of which one is active.
//!
//! Which head that is has nothing to do with which GCS leads: a head stays active while its node lives. Each GCS speaks
//! for its [`own`] head to the leader, whose [`succession`] decides. Until then the head gets [`passive`] answers.

mod own;
pub mod passive;
mod succession;

pub use own::OwnHead;
pub use succession::{ActiveHead, Decision, Succession};
