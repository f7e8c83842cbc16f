//! The table from a path to its handler: gRPC methods first, then plain HTTP.

use std::convert::Infallible;
use std::future::ready;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt};
use muster_proto::Method;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::server::{Grpc, NamedService};
use tower::{Service, ServiceExt};

use super::Caller;
use super::codec::{Erased, Outgoing, decode};

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;
pub type Answer = BoxFuture<'static, Result<Response, Infallible>>;
/// Only the program adds keys, so a quick hash is safe.
pub(super) type ByPath<T> = foldhash::HashMap<&'static str, T>;
type Handler = Arc<dyn Fn(Request) -> Answer + Send + Sync>;
type ErasedHandler<Reply> = Arc<dyn Fn(Caller, Bytes) -> BoxFuture<'static, Result<Reply, Status>> + Send + Sync>;
type ErasedStream = BoxStream<'static, Result<Box<dyn Outgoing>, Status>>;

/// The path of the handler that takes every request that no other method does.
pub const OTHERWISE: &str = "*";

const DEFAULT_REQUEST_LIMIT: usize = 1 << 20;
/// Health checks name a service and nothing else, and Ray lets anyone make them.
const STANDARD_REQUEST_LIMIT: usize = 4 << 10;

#[derive(Clone)]
pub struct Routes {
    methods: Arc<ByPath<Handler>>,
    http: axum::Router,
    health: Arc<dyn Fn() -> &'static str + Send + Sync>,
    request_limit: usize,
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            methods: Arc::default(),
            http: axum::Router::new(),
            health: Arc::new(|| "ok\n"),
            request_limit: DEFAULT_REQUEST_LIMIT,
        }
    }
}

impl Routes {
    /// Sets the largest request that the methods added after it accept.
    pub fn limit_requests(&mut self, bytes: usize) -> &mut Self {
        self.request_limit = bytes;
        self
    }

    /// The handler is dropped at its next await if the caller goes away.
    pub fn unary<S, In, Out, F>(
        &mut self,
        method: Method<In, Out>,
        state: &Arc<S>,
        handler: impl Fn(Arc<S>, In) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        S: Send + Sync + 'static,
        In: Message + Default,
        Out: Message + 'static,
        F: Future<Output = Result<Out, Status>> + Send + 'static,
    {
        self.unary_by(method, state, move |state, _, request| handler(state, request))
    }

    /// Like [`Routes::unary`], for a handler that must know who calls.
    pub fn unary_by<S, In, Out, F>(
        &mut self,
        method: Method<In, Out>,
        state: &Arc<S>,
        handler: impl Fn(Arc<S>, Caller, In) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        S: Send + Sync + 'static,
        In: Message + Default,
        Out: Message + 'static,
        F: Future<Output = Result<Out, Status>> + Send + 'static,
    {
        let handler = erase(state, handler, |reply| Box::new(reply) as Box<dyn Outgoing>);
        self.erased_unary(method.path, handler)
    }

    /// One request, and a stream of replies that is read only as fast as the caller reads.
    pub fn stream<S, In, Out, F, Replies>(
        &mut self,
        method: Method<In, Out>,
        state: &Arc<S>,
        handler: impl Fn(Arc<S>, In) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        S: Send + Sync + 'static,
        In: Message + Default,
        Out: Message + 'static,
        F: Future<Output = Result<Replies, Status>> + Send + 'static,
        Replies: Stream<Item = Result<Out, Status>> + Send + 'static,
    {
        self.stream_by(method, state, move |state, _, request| handler(state, request))
    }

    /// Like [`Routes::stream`], for a handler that must know who calls.
    pub fn stream_by<S, In, Out, F, Replies>(
        &mut self,
        method: Method<In, Out>,
        state: &Arc<S>,
        handler: impl Fn(Arc<S>, Caller, In) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        S: Send + Sync + 'static,
        In: Message + Default,
        Out: Message + 'static,
        F: Future<Output = Result<Replies, Status>> + Send + 'static,
        Replies: Stream<Item = Result<Out, Status>> + Send + 'static,
    {
        let boxed = |replies: Replies| replies.map_ok(|reply| Box::new(reply) as Box<dyn Outgoing>).boxed();
        self.erased_stream(method.path, erase(state, handler, boxed))
    }

    /// For a method that frames its own replies.
    pub fn raw(
        &mut self,
        path: &'static str,
        handler: impl Fn(Request) -> Response + Send + Sync + 'static,
    ) -> &mut Self {
        self.insert(path, Arc::new(move |request| ready(Ok(handler(request))).boxed()))
    }

    /// For requests that are passed on whole.
    pub fn pass(
        &mut self,
        path: &'static str,
        handler: impl Fn(Request) -> Answer + Send + Sync + 'static,
    ) -> &mut Self {
        self.insert(path, Arc::new(handler))
    }

    pub fn http(&mut self, router: axum::Router) -> &mut Self {
        self.http = std::mem::take(&mut self.http).merge(router);
        self
    }

    /// Sets the text of `/healthz`. Its status is always 200, since it tells a supervisor that the process lives.
    pub fn health(&mut self, text: impl Fn() -> &'static str + Send + Sync + 'static) -> &mut Self {
        self.health = Arc::new(text);
        self
    }

    /// Passes each answer of the methods added so far through `wrapper`, which is also given the method's path.
    pub fn wrap_answers(&mut self, wrapper: impl Fn(&'static str, Answer) -> Answer + Clone + Send + Sync + 'static) {
        for (&path, handler) in Arc::make_mut(&mut self.methods) {
            let (inner, wrapper) = (handler.clone(), wrapper.clone());
            *handler = Arc::new(move |request| wrapper(path, inner(request)));
        }
    }

    /// Adds gRPC health, of the server and of each service added so far, and reflection of `muster.v1`.
    pub fn standard_services(&mut self) -> &mut Self {
        fn reflection() -> tonic_reflection::server::Builder<'static> {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(muster_proto::v1::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        }
        let (reporter, health) = tonic_health::server::health_reporter();
        for service in self.methods.keys().filter_map(|path| path.split('/').nth(1)) {
            let marking = reporter.set_service_status(service, tonic_health::ServingStatus::Serving);
            tokio::task::unconstrained(marking).now_or_never().expect("nothing else holds the reporter's lock");
        }
        self.service(|| health.max_decoding_message_size(STANDARD_REQUEST_LIMIT))
            .service(|| reflection().build_v1().expect("the descriptors were made by the build"))
            .service(|| reflection().build_v1alpha().expect("the descriptors were made by the build"))
    }

    pub fn answer(&self, request: Request) -> Answer {
        let path = request.uri().path();
        match self.methods.get(path).or_else(|| self.methods.get(OTHERWISE)) {
            Some(handler) => handler(request),
            None if path == "/healthz" => ready(Ok((self.health)().into_response().map(Body::new))).boxed(),
            None => self.http.clone().oneshot(request).map_ok(|response| response.map(Body::new)).boxed(),
        }
    }

    /// It is made at its first call, which to most of them never comes.
    fn service<S>(&mut self, make: impl FnOnce() -> S + Send + 'static) -> &mut Self
    where
        S: Service<axum::extract::Request, Response = Response, Error = Infallible, Future: Send>,
        S: NamedService + Clone + Send + Sync + 'static,
    {
        let made = Arc::new(LazyLock::new(make));
        let service = tower::service_fn(move |request: axum::extract::Request| S::clone(&made).oneshot(request));
        self.http(axum::Router::new().route_service(&format!("/{}/{{method}}", S::NAME), service))
    }

    fn erased_unary(&mut self, path: &'static str, handler: ErasedHandler<Box<dyn Outgoing>>) -> &mut Self {
        let limit = self.request_limit;
        let serve = move |request| {
            let service = as_service(handler.clone());
            async move { Ok(Grpc::new(Erased).max_decoding_message_size(limit).unary(service, request).await) }.boxed()
        };
        self.insert(path, Arc::new(serve))
    }

    fn erased_stream(&mut self, path: &'static str, handler: ErasedHandler<ErasedStream>) -> &mut Self {
        let limit = self.request_limit;
        let serve = move |request| {
            let mut grpc = Grpc::new(Erased).max_decoding_message_size(limit);
            let service = as_service(handler.clone());
            async move { Ok(grpc.server_streaming(service, request).await) }.boxed()
        };
        self.insert(path, Arc::new(serve))
    }

    fn insert(&mut self, path: &'static str, handler: Handler) -> &mut Self {
        if path != OTHERWISE {
            super::metrics::register(path);
        }
        assert!(Arc::make_mut(&mut self.methods).insert(path, handler).is_none(), "{path} has two handlers");
        self
    }
}

fn erase<S, In, Out, Reply, F>(
    state: &Arc<S>,
    handler: impl Fn(Arc<S>, Caller, In) -> F + Send + Sync + 'static,
    wrap: fn(Out) -> Reply,
) -> ErasedHandler<Reply>
where
    S: Send + Sync + 'static,
    In: Message + Default,
    Out: 'static,
    Reply: Send + 'static,
    F: Future<Output = Result<Out, Status>> + Send + 'static,
{
    let state = state.clone();
    Arc::new(move |caller, bytes| match decode(bytes) {
        Ok(request) => handler(state.clone(), caller, request).map_ok(wrap).boxed(),
        Err(status) => ready(Err(status)).boxed(),
    })
}

fn as_service<Reply>(
    handler: ErasedHandler<Reply>,
) -> impl Service<tonic::Request<Bytes>, Response = tonic::Response<Reply>, Error = Status, Future: Send> {
    tower::service_fn(move |mut request: tonic::Request<Bytes>| {
        handler(request.extensions_mut().remove().unwrap_or_default(), request.into_inner())
            .map_ok(tonic::Response::new)
    })
}

/// The messages that the caller of a [`Routes::raw`] method streams.
pub struct Requests<M>(tonic::Streaming<Bytes>, PhantomData<fn() -> M>);

pub fn requests<M>(body: Body, limit: usize) -> Requests<M> {
    Requests(tonic::Streaming::new_request(Erased, body, None, Some(limit)), PhantomData)
}

impl<M: Message + Default> Requests<M> {
    pub async fn next(&mut self) -> Result<Option<M>, Status> {
        self.next_encoded().await?.map(decode).transpose()
    }

    pub async fn next_encoded(&mut self) -> Result<Option<Bytes>, Status> {
        self.0.message().await
    }
}
