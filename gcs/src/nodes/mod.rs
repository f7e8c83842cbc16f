//! The fleet, of both kinds of node: who is in it, what each last reported, and the poller that asks them.

mod member;
mod membership;
pub mod poller;
pub mod reports;

pub use member::{Drain, Member, death};
pub use membership::{Members, Membership};
