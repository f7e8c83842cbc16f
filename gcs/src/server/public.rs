//! The paths that anyone may ask for, with no token.

use muster_proto::v1::membership;

pub const READINESS: &str = "/readyz";

/// Where a client that has only the pin fetches the authority's certificate.
pub const AUTHORITY: &str = "/ca.crt";

/// Before the name of a token's proof: where its holder fetches the [`muster_common::tls::loopback`] certificate.
pub const PROOF: &str = "/proof/";

/// The status page's files, which hold no data: each one's path, type and text.
pub const ASSETS: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css", include_str!("page/page.css")),
    ("/dom.js", "text/javascript", include_str!("page/dom.js")),
    ("/page.js", "text/javascript", include_str!("page/page.js")),
    ("/link.js", "text/javascript", include_str!("page/link.js")),
    ("/runs.js", "text/javascript", include_str!("page/runs.js")),
    ("/run.js", "text/javascript", include_str!("page/run.js")),
    ("/fleet.js", "text/javascript", include_str!("page/fleet.js")),
];

pub fn includes(path: &str) -> bool {
    // The first test spares nearly every call the others.
    if path.starts_with("/muster.") || path.starts_with("/ray.") {
        return path == membership::CHECK_REFUSAL.path;
    }
    matches!(path.strip_prefix(READINESS), Some("" | "/leader"))
        || path == AUTHORITY
        || path.starts_with(PROOF)
        || ASSETS.iter().any(|(asset, ..)| *asset == path)
}
