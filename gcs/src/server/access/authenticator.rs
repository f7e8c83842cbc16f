//! The first look at every call to a GCS.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use muster_common::rpc::{Admission, Authenticator, Caller, TokenAuthenticator};
use muster_common::tls::Proof;
use muster_common::{Time, Token};
use tonic::Status;

use super::page_keys::{Maker, check_page_key, is_console_data};
use super::roles;
use super::tokens::Tokens;
use crate::server::public;
use crate::store::group::PEER_SERVICE;

/// Lets anyone ask for what is [public](crate::server::public), only the cluster's own token speak as a member, and a named
/// token or a page's key do what its role allows. `others` decides the rest.
pub struct FrontAuthenticator {
    pub others: Arc<dyn Authenticator>,
    pub members: Option<Token>,
    /// The cluster's own token, if it has one, and the named ones.
    pub tokens: Option<(Token, Arc<Tokens>)>,
}

impl Authenticator for FrontAuthenticator {
    fn is_public(&self, path: &str) -> bool {
        public::includes(path) || self.others.is_public(path)
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        if path.starts_with(PEER_SERVICE)
            && let Some(token) = &self.members
        {
            return TokenAuthenticator(token.clone()).check(path, headers);
        }
        let Some(((cluster, tokens), shown)) =
            self.tokens.as_ref().zip(headers.get(AUTHORIZATION).and_then(Token::in_header))
        else {
            return self.others.check(path, headers);
        };
        let key = is_console_data(path).then(|| check_page_key(cluster, shown.secret(), Time::now())).flatten();
        let claim = match key.transpose()? {
            Some(Maker::Cluster) => return Ok(Admission::Granted(Caller::Cluster)),
            Some(Maker::Named(id)) => Claim::KeyOf(id.into()),
            None if shown.is_named() => Claim::Token(shown),
            None => return self.others.check(path, headers),
        };
        if let Some(verdict) = claim.check(tokens, path) {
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
            match claim.check(&tokens, &path) {
                Some(verdict) => verdict,
                None => of_others.await,
            }
        };
        Ok(Admission::Pending(after_catching_up.boxed()))
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.others.proof(name).or_else(|| self.tokens.as_ref()?.1.proof(name))
    }

    fn catch_up(&self) -> BoxFuture<'_, ()> {
        async {
            if let Some((_, tokens)) = &self.tokens {
                tokens.catch_up().await;
            }
        }
        .boxed()
    }
}

/// Which named token a caller shows that it speaks for.
enum Claim {
    Token(Token),
    /// By the id in a page's key.
    KeyOf(String),
}

impl Claim {
    /// `None` if the token is unknown.
    fn check(&self, tokens: &Tokens, path: &str) -> Option<Result<Caller, Status>> {
        let token = match self {
            Self::Token(shown) => tokens.with_digest(&shown.digest()),
            Self::KeyOf(id) => tokens.with_id(id),
        }?;
        Some(roles::check(&token.info, path).map(|()| Caller::Named(token)))
    }
}
