//! The `Kv` service.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_common::{Invalid, require, text};
use muster_proto::v1::*;
use tonic::Status;

use crate::Core;
use crate::machine::MIB;
use crate::store::kv::{Key, Match};

const MAX_PAGE_BYTES: usize = MIB;

pub fn route(routes: &mut Routes, core: &Arc<Core>) {
    routes
        // Room above the largest value, so that one a little too large gets a message that says so.
        .limit_requests(MAX_VALUE_BYTES + MIB)
        .unary(kv::GET, core, get)
        .unary(kv::PUT, core, put)
        .unary(kv::DELETE, core, delete)
        .unary(kv::LIST, core, list);
}

async fn get(core: Arc<Core>, request: GetRequest) -> Result<GetReply, Status> {
    let missing =
        || Status::not_found(format!("there is no key {}", text::clipped(&String::from_utf8_lossy(&request.key), 200)));
    Ok(GetReply { value: core.kv.get(&key(&request.namespace, &request.key)?).ok_or_else(missing)? })
}

async fn put(core: Arc<Core>, request: PutRequest) -> Result<PutReply, Status> {
    require!(!request.key.is_empty(), "a key cannot be empty");
    require!(request.value.len() <= MAX_VALUE_BYTES, "a value can have at most {}", text::size(MAX_VALUE_BYTES as u64));
    let key = key(&request.namespace, &request.key)?;
    Ok(PutReply { added: core.kv.put(key, request.value, !request.if_absent).await?? })
}

async fn delete(core: Arc<Core>, request: DeleteRequest) -> Result<DeleteReply, Status> {
    require!(!request.key.is_empty(), "a key or a prefix cannot be empty: an empty prefix would delete every key");
    let matching = if request.prefix { Match::Prefix } else { Match::Exact };
    Ok(DeleteReply { deleted: core.kv.delete(&key(&request.namespace, &request.key)?, matching).await? as u64 })
}

async fn list(core: Arc<Core>, request: ListRequest) -> Result<ListReply, Status> {
    let prefix = key(&request.namespace, &request.prefix)?;
    let mut reply = ListReply { revision: core.events.revision(), ..ListReply::default() };
    let mut bytes = 0;
    for key in core.kv.snapshot().keys(&prefix, &request.page_token) {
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
