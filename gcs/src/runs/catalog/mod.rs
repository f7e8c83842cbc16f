//! Reading runs and their tasks, from a snapshot and from the history, without holding up a turn.

mod expiry;
mod inputs;
mod lookup;
mod rerun;
mod tasks;
mod usage;

pub use expiry::Retention;
pub use inputs::RecentInputs;
pub use lookup::Catalog;
