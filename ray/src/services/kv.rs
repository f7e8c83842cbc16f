//! `InternalKVGcsService` and `RuntimeEnvGcsService`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::Routes;
use muster_gcs::store::kv::{Key, Match};
use muster_proto::ray::{internal_kv_gcs_service as kv, *};

use super::Reply;
use crate::error::{Code, Error};
use crate::server::Ray;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        kv::INTERNAL_KV_GET => get,
        kv::INTERNAL_KV_MULTI_GET => get_many,
        kv::INTERNAL_KV_PUT => put,
        kv::INTERNAL_KV_DEL => delete,
        kv::INTERNAL_KV_EXISTS => exists,
        kv::INTERNAL_KV_KEYS => keys,
        kv::GET_INTERNAL_CONFIG => config,
        runtime_env_gcs_service::PIN_RUNTIME_ENV_URI => pin,
    }
}

fn key(namespace: &[u8], key: &[u8]) -> Reply<Key> {
    Key::new(namespace, key).map_err(|invalid| Code::KeyError.error(invalid.0))
}

async fn get(ray: Arc<Ray>, request: InternalKvGetRequest) -> Reply<InternalKvGetReply> {
    let value = ray.core.kv.get(&key(&request.namespace, &request.key)?);
    Ok(InternalKvGetReply { status: None, value: value.ok_or_else(|| Code::NotFound.error("Failed to find the key"))? })
}

async fn get_many(ray: Arc<Ray>, request: InternalKvMultiGetRequest) -> Reply<InternalKvMultiGetReply> {
    let mut results = Vec::new();
    // Without repeats, or a small request could ask for one large value a million times.
    for name in BTreeSet::from_iter(request.keys) {
        if let Some(value) = ray.core.kv.get(&key(&request.namespace, &name)?) {
            results.push(MapFieldEntry { key: name, value });
        }
    }
    Ok(InternalKvMultiGetReply { status: None, results })
}

async fn put(ray: Arc<Ray>, request: InternalKvPutRequest) -> Reply<InternalKvPutReply> {
    let added = ray.core.kv.put(key(&request.namespace, &request.key)?, request.value, request.overwrite).await??;
    Ok(InternalKvPutReply { status: None, added })
}

async fn delete(ray: Arc<Ray>, request: InternalKvDelRequest) -> Reply<InternalKvDelReply> {
    let matching = if request.del_by_prefix { Match::Prefix } else { Match::Exact };
    let deleted = ray.core.kv.delete(&key(&request.namespace, &request.key)?, matching).await?;
    Ok(InternalKvDelReply { status: None, deleted_num: deleted as i32 })
}

async fn exists(ray: Arc<Ray>, request: InternalKvExistsRequest) -> Reply<InternalKvExistsReply> {
    Ok(InternalKvExistsReply {
        status: None,
        exists: ray.core.kv.get(&key(&request.namespace, &request.key)?).is_some(),
    })
}

async fn keys(ray: Arc<Ray>, request: InternalKvKeysRequest) -> Reply<InternalKvKeysReply> {
    Ok(InternalKvKeysReply { status: None, results: ray.core.kv.keys(&key(&request.namespace, &request.prefix)?) })
}

async fn config(ray: Arc<Ray>, _: GetInternalConfigRequest) -> Reply<GetInternalConfigReply> {
    Ok(GetInternalConfigReply { status: None, config: ray.config.json.clone() })
}

async fn pin(ray: Arc<Ray>, request: PinRuntimeEnvUriRequest) -> Reply<PinRuntimeEnvUriReply> {
    let duration = Duration::from_secs(request.expiration_s.max(0) as u64);
    ray.machine.request(|state, turn| state.pin(request.uri, duration, turn)).await??;
    // The client now asks whether the package is there. A deletion decided just before the pin must show.
    ray.core.journal.flush().await?;
    Ok(PinRuntimeEnvUriReply::default())
}
