//! The tower layer that turns a caller away before any of its request's body is read.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::Either;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use tonic::Status;
use tonic::body::Body;
use tower::Service;

use super::routes::{Request, Response};
use super::strangers::Visit;
use crate::Token;

/// On a refusal by a GCS that Ray started, this header reads `ray`: a client should try Ray's token.
pub const REALM_HEADER: &str = "muster-realm";

pub trait Guard: Send + Sync {
    /// Whether anyone may ask for `path`.
    fn is_public(&self, path: &str) -> bool;

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<(), Status>;
}

/// Asks for the token everywhere but at `/healthz`.
pub struct TokenGuard(pub Token);

impl Guard for TokenGuard {
    fn is_public(&self, path: &str) -> bool {
        path == "/healthz"
    }

    fn check(&self, _: &str, headers: &HeaderMap) -> Result<(), Status> {
        match headers.get(AUTHORIZATION) {
            Some(header) if self.0.is_in(header) => Ok(()),
            Some(_) => Err(Status::unauthenticated("the token is wrong")),
            None => Err(Status::unauthenticated("the token is missing: send `authorization: Bearer <token>`")),
        }
    }
}

/// Guards one connection.
#[derive(Clone)]
pub struct Gate<S> {
    pub(super) inner: S,
    pub(super) guard: Arc<dyn Guard>,
    pub(super) visit: Arc<Visit>,
}

impl<S: Service<Request, Response = Response>> Service<Request> for Gate<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<Response, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let path = request.uri().path();
        if self.guard.is_public(path) {
            self.visit.on_anonymous_request();
        } else if let Err(status) = self.guard.check(path, request.headers()) {
            self.visit.on_anonymous_request();
            return Either::Right(ready(Ok(refusal(request.headers(), status))));
        } else {
            self.visit.on_authenticated();
        }
        Either::Left(self.inner.call(request))
    }
}

/// In the protocol that the request came in.
pub fn refusal(request: &HeaderMap, status: Status) -> Response {
    if request.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return status.into_http();
    }
    let mut response = Response::new(Body::new(format!("{}\n", status.message())));
    *response.status_mut() = StatusCode::UNAUTHORIZED;
    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}
