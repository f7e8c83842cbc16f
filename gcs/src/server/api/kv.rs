//! The `Kv` service.

use std::sync::Arc;

use muster_common::rpc::{Caller, Routes};
use muster_common::{Invalid, require, text};
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::budget::MIB;
use crate::server::access::user_of;
use crate::store::kv::{Key, Match};

const MAX_PAGE_BYTES: usize = MIB;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        // Room above the largest value, so that one a little too large gets a message that says so.
        .limit_requests(MAX_VALUE_BYTES + MIB)
        .unary_by(kv::GET, gcs, get)
        .unary_by(kv::PUT, gcs, put)
        .unary_by(kv::DELETE, gcs, delete)
        .unary_by(kv::LIST, gcs, list);
}

async fn get(gcs: Arc<Gcs>, caller: Caller, request: GetRequest) -> Result<GetReply, Status> {
    check_reader(&gcs, &caller)?;
    let missing =
        || Status::not_found(format!("there is no key {}", text::clipped(&String::from_utf8_lossy(&request.key), 200)));
    Ok(GetReply { value: gcs.core.kv.get(&key(&request.namespace, &request.key)?).ok_or_else(missing)? })
}

async fn put(gcs: Arc<Gcs>, caller: Caller, request: PutRequest) -> Result<PutReply, Status> {
    check_writer(&gcs, &caller, &request.key)?;
    require!(!request.key.is_empty(), "a key cannot be empty");
    require!(request.value.len() <= MAX_VALUE_BYTES, "a value can have at most {}", text::size(MAX_VALUE_BYTES as u64));
    let key = key(&request.namespace, &request.key)?;
    Ok(PutReply { added: gcs.core.kv.put_once(key, request.value, !request.if_absent, request.call.as_ref()).await?? })
}

async fn delete(gcs: Arc<Gcs>, caller: Caller, request: DeleteRequest) -> Result<DeleteReply, Status> {
    check_writer(&gcs, &caller, &request.key)?;
    require!(!request.key.is_empty(), "a key or a prefix cannot be empty: an empty prefix would delete every key");
    let matching = if request.prefix { Match::Prefix } else { Match::Exact };
    let key = key(&request.namespace, &request.key)?;
    Ok(DeleteReply { deleted: gcs.core.kv.delete_once(&key, matching, request.call.as_ref()).await? as u64 })
}

async fn list(gcs: Arc<Gcs>, caller: Caller, request: ListRequest) -> Result<ListReply, Status> {
    check_reader(&gcs, &caller)?;
    let prefix = key(&request.namespace, &request.prefix)?;
    let mut reply = ListReply { revision: gcs.core.events.revision(), ..ListReply::default() };
    let mut bytes = 0;
    for key in gcs.core.kv.snapshot().keys(&prefix, &request.page_token) {
        let is_paged = request.page_size > 0;
        if is_paged && (reply.keys.len() == request.page_size as usize || bytes >= MAX_PAGE_BYTES) {
            reply.next_page_token = key;
            break;
        }
        bytes += key.len();
        reply.keys.push(key);
    }
    Ok(reply)
}

fn check_reader(gcs: &Gcs, caller: &Caller) -> Result<(), Status> {
    if gcs.provider.is_some() && !caller.is_admin() {
        return Err(Status::permission_denied(
            "Ray keeps its code and secrets among the keys, so only admins use them",
        ));
    }
    Ok(())
}

fn check_writer(gcs: &Gcs, caller: &Caller, key: &[u8]) -> Result<(), Status> {
    check_reader(gcs, caller)?;
    if caller.is_admin() {
        return Ok(());
    }
    let user = user_of(caller).ok_or_else(|| Status::permission_denied("only users and admins change keys"))?;
    let own = format!("{user}/");
    if !key.starts_with(own.as_bytes()) {
        return Err(Status::permission_denied(format!("this token may change only the keys that start with {own}")));
    }
    Ok(())
}

/// Ray's layout joins a namespace and a key with a colon, so with one in the namespace two pairs would share a value.
fn key(namespace: &[u8], key: &[u8]) -> Result<Key, Invalid> {
    // One that comes first joins nothing, since the default namespace has no prefix.
    if let Some(colon) = namespace.iter().skip(1).position(|byte| *byte == b':') {
        let [outer, inner] = [&namespace[..=colon], &namespace[colon + 2..]].map(String::from_utf8_lossy);
        let key = format!("{inner}:{}", String::from_utf8_lossy(key));
        let (outer, key) = (text::excerpt(&outer), text::excerpt(&key));
        return Err(Invalid(format!(
            "a namespace cannot hold a colon; what was stored there is in namespace \"{outer}\", under \"{key}\""
        )));
    }
    Key::new(namespace, key)
}
