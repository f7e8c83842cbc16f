//! The `Kv` service.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_common::{require, text};
use muster_proto::v1::*;
use tonic::Status;

use crate::Core;
use crate::machine::MIB;
use crate::store::kv::{Key, Match};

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
    Ok(GetReply { value: core.kv.get(&Key::new(&request.namespace, &request.key)?).ok_or_else(missing)? })
}

async fn put(core: Arc<Core>, request: PutRequest) -> Result<PutReply, Status> {
    require!(!request.key.is_empty(), "a key cannot be empty");
    require!(request.value.len() <= MAX_VALUE_BYTES, "a value can have at most {}", text::size(MAX_VALUE_BYTES as u64));
    let key = Key::new(&request.namespace, &request.key)?;
    Ok(PutReply { added: core.kv.put(key, request.value, !request.if_absent).await?? })
}

async fn delete(core: Arc<Core>, request: DeleteRequest) -> Result<DeleteReply, Status> {
    require!(!request.key.is_empty(), "a key or a prefix cannot be empty: an empty prefix would delete every key");
    let matching = if request.prefix { Match::Prefix } else { Match::Exact };
    Ok(DeleteReply { deleted: core.kv.delete(&Key::new(&request.namespace, &request.key)?, matching).await? as u64 })
}

async fn list(core: Arc<Core>, request: ListRequest) -> Result<ListReply, Status> {
    let revision = core.events.revision();
    Ok(ListReply { keys: core.kv.keys(&Key::new(&request.namespace, &request.prefix)?), revision })
}
