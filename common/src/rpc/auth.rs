//! The tower layer that turns a caller away before any of its request's body is read.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tonic::Status;
use tonic::body::Body;
use tower::{Layer, Service};

use super::caller::{Caller, Revocable, revoked};
use super::limits::ConnectionState;
use super::routes::{Answer, Request, Response};
use crate::rate::RateLimit;
use crate::tls::Proof;
use crate::{Time, Token};

/// On a refusal by a GCS that Ray started, this header reads `ray`: a client should try Ray's token.
pub const REALM_HEADER: &str = "muster-realm";

pub enum Admission {
    /// Handlers are told who calls. A named token is let in for as long as it is not revoked.
    Granted(Caller),
    /// Someone else must be asked first.
    Pending(BoxFuture<'static, Result<Caller, Status>>),
}

pub trait Authenticator: Send + Sync {
    /// Whether anyone may ask for `path`.
    fn is_public(&self, path: &str) -> bool;

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status>;

    /// The one that a client asks for by `name`, if this server knows its token.
    fn proof(&self, name: &str) -> Option<Proof>;

    /// For a server that learns of tokens from another. Resolves once it has done its best to know all that exist.
    fn catch_up(&self) -> BoxFuture<'_, ()> {
        ready(()).boxed()
    }
}

/// As [`Authenticator::proof`], also for a token that was made a moment ago at another server.
pub async fn proof_for_client(authenticator: &dyn Authenticator, name: &str) -> Option<Proof> {
    if let Some(known) = authenticator.proof(name) {
        return Some(known);
    }
    authenticator.catch_up().await;
    authenticator.proof(name)
}

/// Asks for the token everywhere but at `/healthz`.
pub struct TokenAuthenticator(pub Token);

impl Authenticator for TokenAuthenticator {
    fn is_public(&self, path: &str) -> bool {
        path == "/healthz"
    }

    fn check(&self, _: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        match headers.get(AUTHORIZATION) {
            Some(header) if self.0.is_in(header) => Ok(Admission::Granted(Caller::Cluster)),
            Some(_) => Err(Status::unauthenticated("the token is wrong")),
            None => Err(Status::unauthenticated("the token is missing: send `authorization: Bearer <token>`")),
        }
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.0.proof(name)
    }
}

/// For one connection.
#[derive(Clone)]
pub(super) struct AuthLayer {
    pub authenticator: Arc<dyn Authenticator>,
    pub connection: Arc<ConnectionState>,
}

#[derive(Clone)]
pub(super) struct AuthService<S> {
    inner: S,
    layer: AuthLayer,
}

impl<S> Layer<S> for AuthLayer {
    type Service = AuthService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        AuthService { inner, layer: self.clone() }
    }
}

impl<S> Service<Request> for AuthService<S>
where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = Either<S::Future, Answer>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let AuthLayer { authenticator, connection } = &self.layer;
        if authenticator.is_public(request.uri().path()) {
            return Either::Left(self.inner.call(request));
        }
        let verdict = match authenticator.check(request.uri().path(), request.headers()) {
            Ok(Admission::Granted(caller)) => return serve(&mut self.inner, connection, caller, request),
            Ok(Admission::Pending(verdict)) => verdict,
            Err(status) => ready(Err(status)).boxed(),
        };
        let (mut inner, connection) = (self.inner.clone(), connection.clone());
        let answer = async move {
            match verdict.await {
                Ok(caller) => serve(&mut inner, &connection, caller, request).await,
                Err(status) => {
                    log_refusal(connection.peer, status.message());
                    Ok(refusal(is_grpc(request.headers()), status))
                }
            }
        };
        Either::Right(answer.boxed())
    }
}

fn serve<S>(
    inner: &mut S,
    connection: &ConnectionState,
    caller: Caller,
    mut request: Request,
) -> Either<S::Future, Answer>
where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + 'static,
{
    connection.on_authenticated();
    request.extensions_mut().insert(caller.clone());
    let Caller::Named(token) = caller else { return Either::Left(inner.call(request)) };
    let (is_grpc, answer) = (is_grpc(request.headers()), inner.call(request));
    let answer = async move {
        match token.revoked.run_until_cancelled(answer).await {
            Some(Ok(response)) => Ok(response.map(|body| Revocable::wrap(body, &token))),
            None => Ok(refusal(is_grpc, revoked())),
        }
    };
    Either::Right(answer.boxed())
}

/// Anyone who reaches the port can cause these lines, so each also counts those that the limit left out before it.
pub(super) fn log_refusal(peer: SocketAddr, cause: &str) {
    static LIMIT: LazyLock<Mutex<RateLimit>> = LazyLock::new(|| Mutex::new(RateLimit::new(1, 10)));
    let mut limit = LIMIT.lock();
    if limit.allows(Time::now()) {
        let not_logged = Some(limit.take_dropped()).filter(|count| *count > 0);
        tracing::warn!(%peer, cause, not_logged, "refused a caller");
    }
}

pub fn is_grpc(request: &HeaderMap) -> bool {
    request.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn refusal(is_grpc: bool, status: Status) -> Response {
    if is_grpc {
        return status.into_http();
    }
    let mut response = Response::new(Body::new(format!("{}\n", status.message())));
    *response.status_mut() =
        if status.code() == tonic::Code::PermissionDenied { StatusCode::FORBIDDEN } else { StatusCode::UNAUTHORIZED };
    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}
