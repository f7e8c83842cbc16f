//! `ActorInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::{actor_info_gcs_service as actors, *};

use super::Reply;
use super::listing::{self, page};
use crate::error::{Code, Error};
use crate::ids::{ActorId, job_of};
use crate::server::Ray;
use crate::state::{Creation, Snapshot};

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        actors::REGISTER_ACTOR => register,
        actors::CREATE_ACTOR => create,
        actors::GET_ACTOR_INFO => get,
        actors::GET_NAMED_ACTOR_INFO => get_named,
        actors::KILL_ACTOR_VIA_GCS => kill,
        actors::REPORT_ACTOR_OUT_OF_SCOPE => out_of_scope,
        actors::RESTART_ACTOR_FOR_LINEAGE_RECONSTRUCTION => restart_for_lineage,
    }
    listing::route(routes, ray, actors::LIST_NAMED_ACTORS, |stored, _| stored.actors.remembered(), list_named);
    listing::route(routes, ray, actors::GET_ALL_ACTOR_INFO, rows_to_list, list);
}

async fn register(ray: Arc<Ray>, request: RegisterActorRequest) -> Reply<RegisterActorReply> {
    let creation = Box::new(Creation::parse(request.task_spec.unwrap_or_default())?);
    ray.machine.request(|state, turn| state.register_actor(*creation, turn)).await??;
    Ok(RegisterActorReply::default())
}

/// Held until the actor is alive or dead, so the parsed task is boxed: it is gone long before that.
async fn create(ray: Arc<Ray>, request: CreateActorRequest) -> Reply<CreateActorReply> {
    let creation = Box::new(Creation::parse(request.task_spec.unwrap_or_default())?);
    let outcome = ray.creations.enter(creation.id);
    ray.machine.request(move |state, turn| state.create_actor(*creation, turn)).await??;
    Ok(outcome.answer().await)
}

async fn get(ray: Arc<Ray>, request: GetActorInfoRequest) -> Reply<GetActorInfoReply> {
    let actor_table_data =
        ActorId::parse(&request.actor_id).ok().and_then(|id| ray.machine.stored().actors.encoded_record(&id));
    Ok(GetActorInfoReply { status: None, actor_table_data })
}

async fn get_named(ray: Arc<Ray>, request: GetNamedActorInfoRequest) -> Reply<GetNamedActorInfoReply> {
    let actors = &ray.machine.stored().actors;
    let missing = || Code::NotFound.error(format!("Actor with name '{}' was not found.", request.name));
    let id = actors.named(&request.ray_namespace, &request.name).ok_or_else(missing)?;
    Ok(GetNamedActorInfoReply {
        status: None,
        actor_table_data: actors.encoded_record(&id),
        task_spec: actors.task(&id),
    })
}

fn list_named(_: &Ray, stored: &Snapshot, request: ListNamedActorsRequest) -> ListNamedActorsReply {
    let living = stored.actors.all_named().filter(|actor| actor.state() != ActorState::Dead);
    let wanted = living.filter(|actor| request.all_namespaces || actor.ray_namespace == request.ray_namespace);
    let names =
        wanted.map(|actor| NamedActorInfo { ray_namespace: actor.ray_namespace.clone(), name: actor.name.clone() });
    ListNamedActorsReply { status: None, named_actors_list: names.collect() }
}

/// The state API asks for one actor by listing with a filter.
fn only_actor(request: &GetAllActorInfoRequest) -> Option<ActorId> {
    ActorId::parse(request.filters.as_ref()?.actor_id.as_ref()?).ok()
}

fn rows_to_list(stored: &Snapshot, request: &GetAllActorInfoRequest) -> usize {
    if only_actor(request).is_some() { 1 } else { stored.actors.remembered() }
}

/// The store holds nothing that memory does not, so `show_dead_jobs` changes nothing.
fn list(_: &Ray, Snapshot { actors, .. }: &Snapshot, request: GetAllActorInfoRequest) -> GetAllActorInfoReply {
    let only = only_actor(&request);
    let filters = request.filters.unwrap_or_default();
    let passes = |id: &ActorId, state: ActorState| {
        filters.actor_id.as_ref().is_none_or(|wanted| *wanted == id.as_ref())
            && filters.job_id.as_ref().is_none_or(|wanted| *wanted == job_of(id).as_ref())
            && filters.state.is_none_or(|wanted| wanted == state as i32)
    };
    let ids = only.map_or(ActorId::MIN..=ActorId::NIL, |id| id..=id);
    let page = page(actors.states(ids), request.limit, |(id, state)| passes(id, *state));
    let total = actors.remembered() as i64;
    let num_filtered = if only.is_some() { total - page.items.len() as i64 } else { page.filtered };
    let actor_table_data = page.items.iter().filter_map(|(id, _)| actors.encoded_record(id)).collect();
    GetAllActorInfoReply { status: None, actor_table_data, total, num_filtered }
}

async fn kill(ray: Arc<Ray>, request: KillActorViaGcsRequest) -> Reply<KillActorViaGcsReply> {
    let KillActorViaGcsRequest { actor_id, force_kill, no_restart } = request;
    ray.machine.request(|state, turn| state.kill_actor(&actor_id, force_kill, no_restart, turn)).await??;
    Ok(KillActorViaGcsReply::default())
}

async fn out_of_scope(ray: Arc<Ray>, request: ReportActorOutOfScopeRequest) -> Reply<ReportActorOutOfScopeReply> {
    if let Ok(id) = ActorId::parse(&request.actor_id) {
        let restarts = request.num_restarts_due_to_lineage_reconstruction;
        ray.machine.request(|state, turn| state.on_out_of_scope(id, restarts, turn)).await?;
    }
    Ok(ReportActorOutOfScopeReply::default())
}

async fn restart_for_lineage(
    ray: Arc<Ray>,
    request: RestartActorForLineageReconstructionRequest,
) -> Reply<RestartActorForLineageReconstructionReply> {
    let restarts = request.num_restarts_due_to_lineage_reconstruction;
    ray.machine.request(|state, turn| state.restart_for_lineage(&request.actor_id, restarts, turn)).await??;
    Ok(RestartActorForLineageReconstructionReply::default())
}
