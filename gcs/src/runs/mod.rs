//! The state machine for Muster's own nodes and the runs on them.
//!
//! It is made of parts that each own their data. A part calls those above it in this list, and tells those below it
//! nothing but its events, which the `machine` delivers before the turn ends.
//!
//! | Part | Owns |
//! |---|---|
//! | `run` | nothing: it defines a run, and the forms in which one is asked for, shown, stored and launched |
//! | `lifecycle` | the runs, their stages and their deadlines |
//! | `leases` | what each node should hold and says that it holds, and what each owner has had |
//! | `scheduler` | the waiting queue, the reservations and the `limits`, and it chooses whom to preempt |
//! | `dependencies` | which runs wait for which |
//! | `history` | what has ended |
//! | `replicas`, `arrays` | how far each run of one kind has got with its leases: each is a `supervisor` |
//!
//! Clients change a run through its `controls`, and read through the `catalog`. `dispatch` carries the effects out, and brings the nodes' answers in.

mod arrays;
mod catalog;
mod controls;
mod dependencies;
pub(crate) mod dispatch;
mod effect;
mod explain;
mod history;
mod leases;
mod lifecycle;
mod limits;
mod machine;
mod replicas;
mod run;
mod scheduler;
mod snapshot;
mod supervisor;

pub use catalog::{Catalog, Retention};
pub use controls::{Actor, Control, Patience, not_held};
pub use effect::Effect;
pub use explain::explain;
pub use leases::Predecessors;
pub use lifecycle::RunList;
pub use machine::{Config, Runs};
pub use run::{OutputLocation, Run, Spec, needs_format_3};
pub use snapshot::Snapshot;
