//! What Muster's daemons and clients share: ids, resources, settings, credentials, gRPC and telemetry.

pub mod address;
pub mod discovery;
pub mod files;
pub mod gpus;
pub mod id;
pub mod labels;
pub mod logging;
pub mod metrics;
pub mod process;
pub mod quantity;
pub mod rate;
pub mod resources;
pub mod rpc;
pub mod security;
pub mod settings;
pub mod signals;
pub mod task_outputs;
pub mod text;
pub mod time;
pub mod tls;
pub mod token;
pub mod wait;

pub use address::{Address, Addresses};
pub use gpus::Gpus;
pub use id::{NodeId, RunId};
pub use labels::{Labels, Selector};
pub use quantity::Quantity;
pub use resources::Resources;
pub use time::Time;
pub use token::{Token, TokenFile};

/// Input that is refused. The text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl From<Invalid> for tonic::Status {
    fn from(invalid: Invalid) -> Self {
        Self::invalid_argument(invalid.0)
    }
}

/// Returns an [`Invalid`] with the formatted message, unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Invalid(format!($($message)+)).into()),
        }
    };
}
