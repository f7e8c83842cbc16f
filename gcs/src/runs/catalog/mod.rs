//! Reading runs and their tasks, from a snapshot and from the history, without holding up a turn.

mod expiry;
mod lookup;
mod rerun;
mod tasks;

pub use expiry::Retention;
pub use lookup::Catalog;
