//! The store in Redis or Valkey, laid out as stock Ray lays it out: a hash `RAY<namespace>@<TABLE>` for each table.
//!
//! Several GCSs may reach one Redis, and Redis may forget. Three rules keep what was acknowledged true:
//! - **Terms rise.** A GCS takes the store over under a term above the stored one. Only a higher term fences it. A lower
//!   one, or a missing batch or row, means that Redis went back, and the GCS fills it again from its mirror.
//! - **A commit grants a leader lease,** of 2 s from when it was sent. Whoever takes over serves nothing until
//!   the last lease granted before that has ended. Each counts on its own clock, so clocks need not agree.
//! - **Taking over comes last,** once the GCS knows that it can start on what the store holds.
//!
//! A [`Standby`] takes over only once the lease has ended by itself.

mod layout;
mod link;
mod location;
mod mirror;
mod scripts;
mod sealing;
mod standby;
mod store;
#[cfg(test)]
mod tests;

pub use location::{NotUp, RedisLocation};
pub use standby::Standby;
pub use store::Redis;
