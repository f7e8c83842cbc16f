//! Who may read the status page.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use muster_common::rpc::{Admission, Authenticator, Caller, TokenAuthenticator};
use muster_common::tls::Proof;
use muster_common::{Address, Token};
use tonic::Status;

use crate::server::public::ASSETS;

/// The browser gets a key that opens the page alone, so a link that leaks cannot run a command.
pub(super) fn page_key(token: &Token) -> Token {
    token.derive("status page")
}

/// The key is in the fragment, which a browser sends to no server.
pub fn sign_in_link(address: &Address, tls: bool, token: Option<&Token>) -> String {
    let key = token.map(|token| format!("#key={}", page_key(token).secret())).unwrap_or_default();
    format!("{}://{address}/{key}", if tls { "https" } else { "http" })
}

/// The cluster's token for everything, or the page's key for the page's data.
pub struct PageAuthenticator {
    cluster: TokenAuthenticator,
    key: Token,
}

impl PageAuthenticator {
    pub fn new(token: Token) -> Self {
        Self { key: page_key(&token), cluster: TokenAuthenticator(token) }
    }

    pub fn is_page_data(path: &str) -> bool {
        path.starts_with("/api/")
    }

    /// What commands print may be secret, so the page shows that only to a token.
    pub(super) fn is_open_to_key(path: &str) -> bool {
        Self::is_page_data(path) && path != "/api/output"
    }

    pub fn is_asset(path: &str) -> bool {
        ASSETS.iter().any(|(asset, ..)| *asset == path)
    }
}

impl Authenticator for PageAuthenticator {
    fn is_public(&self, path: &str) -> bool {
        self.cluster.is_public(path) || Self::is_asset(path)
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        let has_key =
            Self::is_open_to_key(path) && headers.get(AUTHORIZATION).is_some_and(|header| self.key.is_in(header));
        if has_key { Ok(Admission::Granted(Caller::Page)) } else { self.cluster.check(path, headers) }
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.cluster.proof(name)
    }
}
