//! Messages generated from the `.proto` files beside this crate, and a [`Method`] for each RPC.
#![allow(clippy::large_enum_variant, reason = "generated code")]

mod encoded;
mod json;

use std::marker::PhantomData;

pub use encoded::Encoded;
pub use json::{Quantities, Word};

/// An RPC's path, together with the types that it takes and returns.
pub struct Method<Request, Reply> {
    pub path: &'static str,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Clone for Method<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Reply> Copy for Method<Request, Reply> {}

impl<Request, Reply> Method<Request, Reply> {
    pub const fn at(path: &'static str) -> Self {
        Self { path, types: PhantomData }
    }
}

/// Muster's API. Beside the [`Method`]s, each service has an ordinary tonic client, such as `kv_client::KvClient`.
pub mod v1 {
    use crate::Word;

    include!(concat!(env!("OUT_DIR"), "/muster.v1.rs"));

    /// For gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/muster.v1.bin"));

    /// The most leases that one node holds.
    pub const MAX_LEASES: usize = 1024;

    /// The most tasks whose output one call reads.
    pub const MAX_TASKS_READ: usize = 1000;

    /// Rises when a raylet of an earlier release could misread what it is given.
    pub const NODE_PROTOCOL: u32 = 1;

    /// Says that a raylet and a GCS, each given by its release and its protocol, cannot work together.
    pub fn mismatch([raylet, gcs]: [(&str, u32); 2]) -> String {
        let [raylet, gcs] = [raylet, gcs].map(|(release, protocol)| format!("{release} (node protocol {protocol})"));
        format!("the raylet is Muster {raylet}, and the GCS is {gcs}: run the same release on both")
    }

    /// The most that the `lines` of an [`Array`] may have.
    pub const MAX_LINES_BYTES: usize = 128 << 20;

    /// The most that one [`Input`] carries.
    pub const MAX_INPUT_BYTES: usize = 512 << 10;

    /// The largest value that `Kv.Put` takes.
    pub const MAX_VALUE_BYTES: usize = 16 << 20;

    impl Explanation {
        /// One that needs no figures.
        pub fn plain(verdict: Verdict, summary: impl Into<String>) -> Self {
            Self { verdict: verdict.into(), summary: summary.into(), ..Self::default() }
        }

        pub fn reserving() -> Self {
            Self::plain(Verdict::Fits, "it has a place, and its nodes are reserving it")
        }

        /// Names what is explained. `name` may be empty.
        pub fn about(self, id: impl ToString, kind: &str, name: &str) -> Self {
            Self { id: id.to_string(), subject: format!("{kind} {name}").trim_end().to_owned(), ..self }
        }
    }

    impl ResourceUse {
        /// Of two commands, whether they ran side by side or in turn.
        pub fn and(self, other: Option<Self>) -> Self {
            let other = other.unwrap_or_default();
            Self {
                peak_memory: self.peak_memory.max(other.peak_memory),
                cpu_us: self.cpu_us.saturating_add(other.cpu_us),
                run_time_ms: self.run_time_ms.max(other.run_time_ms),
                gpu_measured_ms: self.gpu_measured_ms.saturating_add(other.gpu_measured_ms),
                gpu_busy_ms: self.gpu_busy_ms.saturating_add(other.gpu_busy_ms),
                peak_gpu_memory: self.peak_gpu_memory.max(other.peak_gpu_memory),
            }
        }

        pub fn cpu_seconds(self) -> f64 {
            self.cpu_us as f64 / 1e6
        }

        pub fn gpu_use(self) -> Option<f64> {
            (self.gpu_measured_ms > 0).then(|| self.gpu_busy_ms as f64 / self.gpu_measured_ms as f64)
        }
    }

    impl Avoided {
        /// The node, or its devices, in words.
        pub fn site(&self) -> String {
            let gpus = Vec::from_iter(self.gpus.iter().map(u32::to_string)).join(",");
            if gpus.is_empty() {
                format!("node {}", self.node_name)
            } else {
                format!("GPU {gpus} of node {}", self.node_name)
            }
        }
    }

    impl Death {
        /// Its raylet may yet come back.
        pub fn was_unplanned(&self) -> bool {
            matches!(self.cause(), DeathCause::Silent | DeathCause::Crashed)
        }
    }

    impl Run {
        /// Its state as users are shown it, which tells those that are held or out of touch from the rest.
        pub fn state_word(&self) -> String {
            match self {
                Self { held: true, .. } => "held".into(),
                Self { out_of_touch, .. } if !out_of_touch.is_empty() => "out of touch".into(),
                _ => self.state().word(),
            }
        }
    }

    impl RunSpec {
        /// The start of a command whose program is stored among the run's tools.
        pub const LAUNCHER: [&str; 3] = ["sh", "-c", r#"eval "${MUSTER_START?}""#];

        pub fn has_stored_program(&self) -> bool {
            self.command.iter().take(Self::LAUNCHER.len()).eq(Self::LAUNCHER)
        }

        /// The command as its owner typed it.
        pub fn typed_command(&self) -> &[String] {
            &self.command[if self.has_stored_program() { Self::LAUNCHER.len() } else { 0 }..]
        }
    }

    impl RunRef {
        pub fn new(id: impl Into<String>) -> Self {
            Self { id: id.into(), by: String::new() }
        }
    }

    impl Role {
        /// Whether its holder may run commands.
        pub fn can_work(self) -> bool {
            matches!(self, Self::User | Self::Admin)
        }
    }

    impl Cause {
        /// Whether the attempt was stopped in order to be made again, and so uses up no retry.
        pub fn is_interruption(self) -> bool {
            matches!(self, Self::Preempted | Self::Requeued)
        }
    }

    impl RunState {
        pub fn is_final(self) -> bool {
            !matches!(self, Self::Unspecified | Self::Pending | Self::Running)
        }
    }
}

/// What Muster stores.
pub mod store {
    include!(concat!(env!("OUT_DIR"), "/muster.store.rs"));
}

/// Between the GCSs of a Ray cluster that has several heads.
#[allow(clippy::module_inception, reason = "generated code")]
pub mod heads {
    include!(concat!(env!("OUT_DIR"), "/muster.heads.rs"));
}

/// Ray's wire format.
pub mod ray {
    include!(concat!(env!("OUT_DIR"), "/ray.rpc.rs"));

    pub mod autoscaler {
        include!(concat!(env!("OUT_DIR"), "/ray.rpc.autoscaler.rs"));
    }

    pub mod events {
        include!(concat!(env!("OUT_DIR"), "/ray.rpc.events.rs"));
    }

    pub mod syncer {
        include!(concat!(env!("OUT_DIR"), "/ray.rpc.syncer.rs"));
    }

    pub mod otlp {
        include!(concat!(env!("OUT_DIR"), "/opentelemetry.proto.collector.metrics.v1.rs"));
    }
}
