//! Who may call what.

mod page;
mod roles;
mod tokens;

use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use muster_common::Token;
use muster_common::rpc::{Admission, Authenticator, Caller, TokenAuthenticator};
use muster_common::tls::Proof;
use tonic::Status;

pub use page::{PageAuthenticator, sign_in_link};
pub use roles::{require_owner, user_of};
pub use tokens::Tokens;

use super::AUTHORITY;
use super::front::READINESS;
use crate::store::group::Group;

/// Lets anyone ask for readiness or the authority, only the cluster's own token speak as a member, and a named token do what its role
/// allows. `others` decides the rest.
pub(super) struct FrontAuthenticator {
    pub others: Arc<dyn Authenticator>,
    pub members: Option<Token>,
    /// `None` in a cluster that has no token of its own.
    pub named: Option<Arc<Tokens>>,
}

impl Authenticator for FrontAuthenticator {
    fn is_public(&self, path: &str) -> bool {
        matches!(path.strip_prefix(READINESS), Some("" | "/leader")) || path == AUTHORITY || self.others.is_public(path)
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        if let Some(token) = self.members.as_ref().filter(|_| path.starts_with(Group::PEER_SERVICE)) {
            return TokenAuthenticator(token.clone()).check(path, headers);
        }
        let shown = || headers.get(AUTHORIZATION).and_then(Token::in_header);
        let Some(token) = self.named.as_ref().filter(|named| !named.is_empty()).and_then(|it| it.find(&shown()?, path))
        else {
            return self.others.check(path, headers);
        };
        roles::check(&token.info, path)?;
        Ok(Admission::Granted(Caller::Named(token)))
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.others.proof(name).or_else(|| self.named.as_ref()?.proof(name))
    }
}
