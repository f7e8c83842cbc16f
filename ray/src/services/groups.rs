//! `PlacementGroupInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{placement_group_info_gcs_service as groups, *};

use super::Reply;
use super::listing::{self, page};
use crate::error::{Code, Error};
use crate::ids::GroupId;
use crate::server::Ray;
use crate::state::Snapshot;
use crate::state::infer_gpu_domain;
use crate::wire::decoded;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        groups::CREATE_PLACEMENT_GROUP => create,
        groups::REMOVE_PLACEMENT_GROUP => remove,
        groups::GET_PLACEMENT_GROUP => get,
        groups::GET_NAMED_PLACEMENT_GROUP => get_named,
        groups::WAIT_PLACEMENT_GROUP_UNTIL_READY => wait,
    }
    listing::route(routes, ray, groups::GET_ALL_PLACEMENT_GROUP, |stored, _| stored.groups.remembered(), list);
}

async fn create(ray: Arc<Ray>, request: CreatePlacementGroupRequest) -> Reply<CreatePlacementGroupReply> {
    let mut spec = request.placement_group_spec.unwrap_or_default();
    if ray.config.release.infers_gpu_domain() {
        infer_gpu_domain(&mut spec);
    }
    ray.machine.request(|state, turn| state.create_group(spec, turn)).await??;
    Ok(CreatePlacementGroupReply::default())
}

async fn remove(ray: Arc<Ray>, request: RemovePlacementGroupRequest) -> Reply<RemovePlacementGroupReply> {
    if let Ok(id) = GroupId::parse(&request.placement_group_id) {
        ray.machine.request(|state, turn| state.remove_group(id, turn)).await?;
    }
    Ok(RemovePlacementGroupReply::default())
}

async fn get(ray: Arc<Ray>, request: GetPlacementGroupRequest) -> Reply<GetPlacementGroupReply> {
    let record =
        GroupId::parse(&request.placement_group_id).ok().and_then(|id| ray.machine.stored().groups.record(&id));
    Ok(GetPlacementGroupReply { status: None, placement_group_table_data: record })
}

async fn get_named(ray: Arc<Ray>, request: GetNamedPlacementGroupRequest) -> Reply<GetNamedPlacementGroupReply> {
    let record = ray.machine.stored().groups.named(&request.ray_namespace, &request.name);
    Ok(GetNamedPlacementGroupReply { status: None, placement_group_table_data: record })
}

fn list(
    _: &Ray,
    Snapshot { groups, .. }: &Snapshot,
    request: GetAllPlacementGroupRequest,
) -> GetAllPlacementGroupReply {
    let all = groups.live().map(|(_, group)| group.record.clone()).chain(groups.removed().map(decoded));
    let placement_group_table_data = page(all, request.limit, |_| true).items;
    GetAllPlacementGroupReply { status: None, placement_group_table_data, total: groups.remembered() as i64 }
}

/// Held even for an unknown group, whose creation may still be on its way.
async fn wait(ray: Arc<Ray>, request: WaitPlacementGroupUntilReadyRequest) -> Reply<WaitPlacementGroupUntilReadyReply> {
    let removed = || Code::NotFound.error("Placement group is removed.");
    let id = GroupId::parse(&request.placement_group_id).map_err(|_| removed())?;
    let is_ready = ray.group_waits.enter(id);
    ray.machine.request(|state, turn| state.answer_waits(id, turn)).await?;
    is_ready.answer().await.then(WaitPlacementGroupUntilReadyReply::default).ok_or_else(removed)
}
