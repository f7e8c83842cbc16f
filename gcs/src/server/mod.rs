//! The GCS put together, and served on its one port.
//!
//! `startup` makes a [`Gcs`] and a [`Front`], which is the port. The front checks each call with `access`, and while
//! this GCS leads gives it to `api`, `console` or `metrics`. Those read the `Gcs` through `views`, `listings` and `problems`.

mod access;
mod api;
mod certifier;
mod console;
mod front;
mod gcs;
mod isolation;
mod leader_lease;
mod listings;
mod members;
mod metrics;
mod problems;
mod provider;
mod public;
mod role;
mod standalone;
mod startup;
mod views;

pub use access::{is_console_data, sign_in_link};
pub use front::{Departure, Front};
pub use gcs::Gcs;
pub use provider::{NodeProvider, Scope};
pub use standalone::Standalone;
pub use startup::{Additions, Plan, Started, Startup, Takeover};
