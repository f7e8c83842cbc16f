//! The names of the tables that the core keeps, and of the rows in [`META`] that several parts read.

pub type Table = &'static str;

pub const META: Table = "MUSTER_META";
pub const NODES: Table = "MUSTER_NODE";
pub const RUNS: Table = "MUSTER_RUN";
/// What runs pass with `--env`, apart from their records. These are secrets: once deleted they must be unreadable.
pub const RUN_ENV: Table = "MUSTER_RUN_ENV";
pub const TOKENS: Table = "MUSTER_TOKEN";
pub const KV: Table = "KV";
pub const KV_RECEIPTS: Table = "MUSTER_KV_RECEIPT";
/// See [`super::events`].
pub(super) const EVENTS: Table = "MUSTER_EVENT";
/// Only in the store of a member of a [`super::group`].
pub(super) const GROUP: Table = "MUSTER_GROUP";
/// One decimal number, under the empty key.
pub const JOB_COUNTER: Table = "JobCounter";

/// In [`META`]. It changes whenever [`TOKENS`] does, so that a standby need not read that table to find out.
pub const TOKENS_VERSION_KEY: &str = "tokens_version";

/// In [`META`], from the import of a backup until the first start on it.
pub const RESTORED_KEY: &str = "restored";

/// In [`META`].
pub const CLUSTER_KEY: &str = "cluster_id";

/// Both in [`META`], as PEM.
pub const AUTHORITY_CERTIFICATE_KEY: &str = "authority_certificate";
pub const AUTHORITY_KEY: &str = "authority_key";

/// Whether it is one of the [`super::cold`] tables.
pub fn is_cold(table: &str) -> bool {
    table.starts_with("MUSTER_HISTORY")
}
