//! Whether the node, and each of its GPUs, is fit for work.

mod check;
mod gpu_watch;
mod nvml;

pub use check::keep_checking;
pub use gpu_watch::GpuWatch;
