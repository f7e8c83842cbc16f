//! `ActorInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::{actor_info_gcs_service as actors, *};

use super::{Reply, page};
use crate::ids::{ActorId, job_of};
use crate::refusal::{Code, Refusal};
use crate::server::Ray;
use crate::state::Creation;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        actors::REGISTER_ACTOR => register,
        actors::CREATE_ACTOR => create,
        actors::GET_ACTOR_INFO => get,
        actors::GET_NAMED_ACTOR_INFO => get_named,
        actors::LIST_NAMED_ACTORS => list_named,
        actors::GET_ALL_ACTOR_INFO => list,
        actors::KILL_ACTOR_VIA_GCS => kill,
        actors::REPORT_ACTOR_OUT_OF_SCOPE => out_of_scope,
        actors::RESTART_ACTOR_FOR_LINEAGE_RECONSTRUCTION => revive,
    }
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
        ActorId::parse(&request.actor_id).ok().and_then(|id| ray.machine.read(|state, _| state.actors.record(&id)));
    Ok(GetActorInfoReply { status: None, actor_table_data })
}

async fn get_named(ray: Arc<Ray>, request: GetNamedActorInfoRequest) -> Reply<GetNamedActorInfoReply> {
    let missing = Code::NotFound.refuse(format!("Actor with name '{}' was not found.", request.name));
    ray.machine.read(|state, _| {
        let actor = state.actors.named(request.ray_namespace, request.name).ok_or(missing)?;
        Ok(GetNamedActorInfoReply {
            status: None,
            actor_table_data: Some(actor.record.clone()),
            task_spec: Some(actor.task.clone()),
        })
    })
}

async fn list_named(ray: Arc<Ray>, request: ListNamedActorsRequest) -> Reply<ListNamedActorsReply> {
    let named_actors_list = ray.machine.read(|state, _| {
        let living = state.actors.all_named().filter(|actor| actor.state() != ActorState::Dead);
        let wanted = living.filter(|actor| request.all_namespaces || actor.ray_namespace == request.ray_namespace);
        wanted
            .map(|actor| NamedActorInfo { ray_namespace: actor.ray_namespace.clone(), name: actor.name.clone() })
            .collect()
    });
    Ok(ListNamedActorsReply { status: None, named_actors_list })
}

/// The store holds nothing that memory does not, so `show_dead_jobs` changes nothing.
async fn list(ray: Arc<Ray>, request: GetAllActorInfoRequest) -> Reply<GetAllActorInfoReply> {
    let filters = request.filters.unwrap_or_default();
    let passes = |id: &ActorId, state: ActorState| {
        filters.actor_id.as_ref().is_none_or(|wanted| *wanted == id.as_ref())
            && filters.job_id.as_ref().is_none_or(|wanted| *wanted == job_of(id).as_ref())
            && filters.state.is_none_or(|wanted| wanted == state as i32)
    };
    // The state API asks for one actor by listing with a filter.
    let only = filters.actor_id.as_ref().and_then(|id| ActorId::parse(id).ok());
    let ids = only.map_or(ActorId::MIN..=ActorId::NIL, |id| id..=id);
    Ok(ray.machine.read(|state, _| {
        let (listed, filtered) = page(state.actors.states(ids), request.limit, |(id, state)| passes(id, *state));
        let total = state.actors.remembered() as i64;
        let num_filtered = if only.is_some() { total - listed.len() as i64 } else { filtered };
        let actor_table_data = listed.iter().filter_map(|(id, _)| state.actors.encoded_record(id)).collect();
        GetAllActorInfoReply { status: None, actor_table_data, total, num_filtered }
    }))
}

async fn kill(ray: Arc<Ray>, request: KillActorViaGcsRequest) -> Reply<KillActorViaGcsReply> {
    let KillActorViaGcsRequest { actor_id, force_kill, no_restart } = request;
    ray.machine.request(|state, turn| state.kill_actor(&actor_id, force_kill, no_restart, turn)).await??;
    Ok(KillActorViaGcsReply::default())
}

async fn out_of_scope(ray: Arc<Ray>, request: ReportActorOutOfScopeRequest) -> Reply<ReportActorOutOfScopeReply> {
    if let Ok(id) = ActorId::parse(&request.actor_id) {
        let revivals = request.num_restarts_due_to_lineage_reconstruction;
        ray.machine.request(|state, turn| state.on_out_of_scope(id, revivals, turn)).await?;
    }
    Ok(ReportActorOutOfScopeReply::default())
}

async fn revive(
    ray: Arc<Ray>,
    request: RestartActorForLineageReconstructionRequest,
) -> Reply<RestartActorForLineageReconstructionReply> {
    let revivals = request.num_restarts_due_to_lineage_reconstruction;
    ray.machine.request(|state, turn| state.revive_actor(&request.actor_id, revivals, turn)).await??;
    Ok(RestartActorForLineageReconstructionReply::default())
}
