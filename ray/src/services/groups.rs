//! `PlacementGroupInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{placement_group_info_gcs_service as groups, *};

use super::{Reply, page};
use crate::ids::GroupId;
use crate::refusal::{Code, Refusal};
use crate::server::Ray;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        groups::CREATE_PLACEMENT_GROUP => create,
        groups::REMOVE_PLACEMENT_GROUP => remove,
        groups::GET_PLACEMENT_GROUP => get,
        groups::GET_NAMED_PLACEMENT_GROUP => get_named,
        groups::GET_ALL_PLACEMENT_GROUP => list,
        groups::WAIT_PLACEMENT_GROUP_UNTIL_READY => wait,
    }
}

async fn create(ray: Arc<Ray>, request: CreatePlacementGroupRequest) -> Reply<CreatePlacementGroupReply> {
    ray.machine
        .request(|state, turn| state.create_group(request.placement_group_spec.unwrap_or_default(), turn))
        .await??;
    Ok(CreatePlacementGroupReply::default())
}

async fn remove(ray: Arc<Ray>, request: RemovePlacementGroupRequest) -> Reply<RemovePlacementGroupReply> {
    if let Ok(id) = GroupId::parse(&request.placement_group_id) {
        ray.machine.request(|state, turn| state.remove_group(id, turn)).await?;
    }
    Ok(RemovePlacementGroupReply::default())
}

async fn get(ray: Arc<Ray>, request: GetPlacementGroupRequest) -> Reply<GetPlacementGroupReply> {
    let record = GroupId::parse(&request.placement_group_id)
        .ok()
        .and_then(|id| ray.machine.read(|state, _| state.groups.record(&id)));
    Ok(GetPlacementGroupReply { status: None, placement_group_table_data: record })
}

async fn get_named(ray: Arc<Ray>, request: GetNamedPlacementGroupRequest) -> Reply<GetNamedPlacementGroupReply> {
    let record = ray.machine.read(|state, _| state.groups.named(request.ray_namespace, request.name));
    Ok(GetNamedPlacementGroupReply { status: None, placement_group_table_data: record })
}

async fn list(ray: Arc<Ray>, request: GetAllPlacementGroupRequest) -> Reply<GetAllPlacementGroupReply> {
    Ok(ray.machine.read(|state, _| {
        let all = state.groups.live().map(|(_, group)| group.record.clone()).chain(state.groups.removed());
        let total = state.groups.remembered() as i64;
        GetAllPlacementGroupReply {
            status: None,
            placement_group_table_data: page(all, request.limit, |_| true).0,
            total,
        }
    }))
}

/// Held even for an unknown group, whose creation may still be on its way.
async fn wait(ray: Arc<Ray>, request: WaitPlacementGroupUntilReadyRequest) -> Reply<WaitPlacementGroupUntilReadyReply> {
    let removed = || Code::NotFound.refuse("Placement group is removed.");
    let id = GroupId::parse(&request.placement_group_id).map_err(|_| removed())?;
    let is_ready = ray.group_waits.enter(id);
    ray.machine.request(|state, turn| state.answer_waits(id, turn)).await?;
    is_ready.answer().await.then(WaitPlacementGroupUntilReadyReply::default).ok_or_else(removed)
}
