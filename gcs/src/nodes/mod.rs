//! The fleet, of both kinds of node: who is in it, what each last reported, and the poller that asks them.

mod entry;
mod membership;
pub mod poller;
pub mod reports;

pub use entry::{Drain, Maintenance, NodeEntry, death};
pub use membership::{Membership, NodeList};
