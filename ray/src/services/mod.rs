//! Ray's RPCs. A handler reads the request, takes a turn or a look, and writes the reply.

/// Routes methods whose replies carry Ray's own status, which is where a final refusal goes.
macro_rules! route {
    ($routes:ident, $ray:expr, $($method:path => $handler:expr,)*) => {$(
        $routes.unary($method, $ray, async |ray, request| match $handler(ray, request).await {
            Ok(reply) => Ok(reply),
            Err(Refusal::Passing(status)) => Err(status),
            Err(Refusal::Final(code, message)) => {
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
mod jobs;
mod kv;
mod nodes;
mod pubsub;
mod sync;
mod tasks;
mod workers;

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::Method;

use crate::refusal::Refusal;
use crate::server::Ray;

type Reply<T> = Result<T, Refusal>;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    routes.limit_requests(ray.config.largest_message);
    let services = [
        actors::route,
        autoscaler::route,
        groups::route,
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

/// A listing: what passed the filter up to the limit, and how many did not pass.
fn page<T>(all: impl Iterator<Item = T>, limit: Option<i64>, mut passes: impl FnMut(&T) -> bool) -> (Vec<T>, i64) {
    let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
    let mut filtered = 0;
    let passing = all.filter(|item| {
        let passed = passes(item);
        filtered += i64::from(!passed);
        passed
    });
    (passing.take(limit).collect(), filtered)
}
