//! The paths that anyone may ask for, with no token.

use muster_proto::v1::membership;

use super::console::assets;

pub const READINESS: &str = "/readyz";

/// Where a client that has only the pin fetches the authority's certificate.
pub const AUTHORITY: &str = "/ca.crt";

/// Before the name of a token's proof: where its holder fetches the [`muster_common::tls::loopback`] certificate.
pub const PROOF: &str = "/proof/";

pub fn includes(path: &str) -> bool {
    // The first test spares nearly every call the others.
    if path.starts_with("/muster.") || path.starts_with("/ray.") {
        return path == membership::CHECK_REFUSAL.path;
    }
    matches!(path.strip_prefix(READINESS), Some("" | "/leader"))
        || path == AUTHORITY
        || path.starts_with(PROOF)
        || assets::find(path).is_some()
}
