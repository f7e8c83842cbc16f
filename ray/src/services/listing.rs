//! Replies whose size grows with the cluster. They are made from a snapshot of what is stored, and a long one is made
//! and encoded off the serving threads.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use muster_common::rpc::Routes;
use muster_proto::Method;
use prost::encoding::{DecodeContext, WireType, skip_field};
use prost::{DecodeError, Message};
use tonic::Status;

use crate::server::Ray;
use crate::state::Snapshot;

/// Up to this many rows, a listing costs less than handing it to another thread and back.
const FEW_ROWS: usize = 128;

/// What passed a filter, up to a limit.
pub struct Page<T> {
    pub items: Vec<T>,
    /// How many did not pass, before the limit was reached.
    pub filtered: i64,
}

/// A negative limit is none.
pub fn page<T>(all: impl Iterator<Item = T>, limit: Option<i64>, passes: impl Fn(&T) -> bool) -> Page<T> {
    let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
    let mut page = Page { items: Vec::new(), filtered: 0 };
    for item in all {
        if page.items.len() == limit {
            break;
        } else if passes(&item) {
            page.items.push(item);
        } else {
            page.filtered += 1;
        }
    }
    page
}

/// `rows` says how many rows `list` may have to look at.
pub fn route<In: Message + Default + 'static, Out: Message + 'static>(
    routes: &mut Routes,
    ray: &Arc<Ray>,
    method: Method<In, Out>,
    rows: fn(&Snapshot, &In) -> usize,
    list: fn(&Ray, &Snapshot, In) -> Out,
) {
    routes.unary(Method::<In, Encoded>::at(method.path), ray, move |ray, request| reply(ray, request, rows, list));
}

pub async fn reply<In: Send + 'static, Out: Message + 'static>(
    ray: Arc<Ray>,
    request: In,
    rows: fn(&Snapshot, &In) -> usize,
    list: fn(&Ray, &Snapshot, In) -> Out,
) -> Result<Encoded, Status> {
    let rows = rows(&ray.machine.stored(), &request);
    run(ray, rows, move |ray, stored| Encoded(list(ray, stored, request).encode_to_vec())).await
}

pub async fn run<T: Send + 'static>(
    ray: Arc<Ray>,
    rows: usize,
    list: impl FnOnce(&Ray, &Snapshot) -> T + Send + 'static,
) -> Result<T, Status> {
    // The snapshot is taken only when the work begins, so that a caller that waits keeps no old one alive.
    let reader = ray.clone();
    let work = move || list(&reader, &reader.machine.stored());
    if rows <= FEW_ROWS { Ok(work()) } else { ray.listings.run(0, work).await }
}

/// A message that is already in its wire form.
pub struct Encoded(Vec<u8>);

impl Message for Encoded {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(wire_type, tag, buffer, context)
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
