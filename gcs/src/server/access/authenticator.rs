//! The first look at every call to a GCS.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use muster_common::Token;
use muster_common::rpc::{Admission, Authenticator, Caller, TokenAuthenticator};
use muster_common::tls::Proof;
use tonic::Status;

use super::roles;
use super::tokens::{Tokens, may_be_named};
use crate::server::public::{AUTHORITY, READINESS};
use crate::store::group::PEER_SERVICE;

/// Lets anyone ask for readiness or the authority, only the cluster's own token speak as a member, and a named token do
/// what its role allows. `others` decides the rest.
pub struct FrontAuthenticator {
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
        if path.starts_with(PEER_SERVICE)
            && let Some(token) = &self.members
        {
            return TokenAuthenticator(token.clone()).check(path, headers);
        }
        let shown = headers.get(AUTHORIZATION).and_then(Token::in_header).filter(|shown| may_be_named(shown, path));
        let Some((tokens, shown)) = self.named.as_ref().zip(shown) else { return self.others.check(path, headers) };
        if let Some(verdict) = check_named(tokens, &shown, path) {
            return verdict.map(Admission::Granted);
        }
        let of_others = match self.others.check(path, headers) {
            Ok(Admission::Granted(caller)) => return Ok(Admission::Granted(caller)),
            Ok(Admission::Pending(verdict)) => verdict,
            Err(status) => std::future::ready(Err(status)).boxed(),
        };
        let (tokens, path) = (tokens.clone(), path.to_owned());
        let after_catching_up = async move {
            tokens.catch_up().await;
            match check_named(&tokens, &shown, &path) {
                Some(verdict) => verdict,
                None => of_others.await,
            }
        };
        Ok(Admission::Pending(after_catching_up.boxed()))
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.others.proof(name).or_else(|| self.named.as_ref()?.proof(name))
    }

    fn catch_up(&self) -> BoxFuture<'_, ()> {
        async {
            if let Some(tokens) = &self.named {
                tokens.catch_up().await;
            }
        }
        .boxed()
    }
}

/// `None` if the token is unknown.
fn check_named(tokens: &Tokens, shown: &Token, path: &str) -> Option<Result<Caller, Status>> {
    let token = tokens.find(shown, path)?;
    Some(roles::check(&token.info, path).map(|()| Caller::Named(token)))
}
