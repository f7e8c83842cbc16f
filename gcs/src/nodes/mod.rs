//! The fleet, of both kinds of node: who is in it, what each last reported, and the poller that asks them.

mod entry;
mod membership;
pub mod poller;
pub mod reports;

pub use entry::{Drain, NodeEntry, death};
pub use membership::{Membership, NodeList};
