//! Ray's RPCs. A handler reads the request, takes a turn or reads what is stored, and writes the reply.

/// Routes methods whose replies carry Ray's own status, which is where a permanent error goes.
macro_rules! route {
    ($routes:ident, $ray:expr, $($method:path => $handler:expr,)*) => {$(
        $routes.unary($method, $ray, async |ray, request| match $handler(ray, request).await {
            Ok(reply) => Ok(reply),
            Err(Error::Retryable(status)) => Err(status),
            Err(Error::Permanent(code, message)) => {
                let mut reply = super::blank_reply($method);
                reply.status = Some(code.status(message));
                Ok(reply)
            }
        });
    )*};
}

mod actors;
mod autoscaler;
mod groups;
mod heads;
mod jobs;
mod kv;
mod listing;
mod nodes;
mod pubsub;
mod sync;
mod tasks;
mod workers;

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::Method;

use crate::error::Error;
use crate::server::Ray;

type Reply<T> = Result<T, Error>;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    routes.limit_requests(ray.config.largest_message);
    let services = [
        actors::route,
        autoscaler::route,
        groups::route,
        heads::route,
        jobs::route,
        kv::route,
        nodes::route,
        pubsub::route,
        sync::route,
        tasks::route,
        workers::route,
    ];
    services.iter().for_each(|route| route(routes, ray));
}

fn blank_reply<In, Out: Default>(_: Method<In, Out>) -> Out {
    Out::default()
}
