//! Durable state: named tables of plain bytes, written in atomic batches. All but the [`cold`] are read once, at start.
//!
//! The rest of the GCS writes through a [`Journal`], which commits to one of three backends: `embedded`, `redis`, or a
//! [`group`] of members.

mod backend;
pub mod backup;
pub mod cold;
mod contents;
mod election;
mod embedded;
pub mod events;
mod format;
pub mod group;
mod journal;
pub mod kv;
mod location;
mod redis;
mod seal;
mod space;
mod tables;
mod upgrade;

pub use self::redis::{NotUp, RedisLocation, Standby};
pub use backend::{Backend, Fenced, Leader, Receipt, Snapshot};
pub use contents::{Contents, Write};
pub use election::Election;
pub use embedded::is_disk_fault;
pub use format::Format;
pub use journal::{Commit, Journal};
pub use location::Location;
pub use seal::{Seal, SealSettings, Unsealer};
pub use tables::*;
pub use upgrade::Upgrade;
