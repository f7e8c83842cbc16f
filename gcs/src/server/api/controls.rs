//! The calls of the `Runs` service that change runs, or their owners' limits.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use muster_common::rpc::{self, Caller, Routes};
use muster_common::{require, signals, text};
use muster_proto::Word;
use muster_proto::v1::release_runs_request::Runs as Which;
use muster_proto::v1::*;
use tonic::{Code, Status};

use crate::Gcs;
use crate::blocking::run_blocking;
use crate::runs::{Actor, Control, not_held};
use crate::server::access::require_owner;

/// Keeps one turn short.
const CANCELS_PER_TURN: usize = 512;
const SIGNAL_DEADLINE: Duration = Duration::from_secs(5);
const NODES_SIGNALLED_AT_ONCE: usize = 256;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary_by(runs::UPDATE_RUN, gcs, async |gcs, caller, UpdateRunRequest { run, change }| {
            control(&gcs, &caller, run, Control::Update(change.unwrap_or_default().into())).await
        })
        .unary_by(runs::HOLD_RUN, gcs, async |gcs, caller, run| control(&gcs, &caller, Some(run), Control::Hold).await)
        .unary_by(runs::REQUEUE_RUN, gcs, async |gcs, caller, RequeueRunRequest { run, attempt }| {
            control(&gcs, &caller, run, Control::Requeue { attempt }).await
        })
        .unary_by(runs::CANCEL_RUN, gcs, async |gcs, caller, run| {
            control(&gcs, &caller, Some(run), Control::Cancel).await
        })
        .unary_by(runs::CANCEL_TASK, gcs, async |gcs, caller, TaskRef { run, task }| {
            control(&gcs, &caller, run, Control::CancelTask(task)).await
        })
        .unary_by(runs::CANCEL_RUNS, gcs, cancel_all)
        .unary_by(runs::RELEASE_RUNS, gcs, release)
        .unary_by(runs::SIGNAL_RUN, gcs, signal)
        .unary(runs::SET_LIMIT, gcs, async |gcs, limit| {
            gcs.runs().request(|runs, turn| runs.set_limit(limit, turn)).await?
        })
        .unary(runs::CLEAR_LIMIT, gcs, async |gcs, ClearLimitRequest { owner }| {
            gcs.runs().request(|runs, turn| runs.clear_limit(&owner, turn)).await?
        })
        .unary(runs::LIST_LIMITS, gcs, async |gcs, _| Ok(ListLimitsReply { limits: gcs.runs().stored().limits() }));
}

/// Only the holder of the cluster's token says `by` whom a change is made.
fn actor(caller: &Caller, by: String) -> Result<Actor, Status> {
    let name = caller.token().map_or(by, |token| token.info.user.clone());
    if !name.is_empty() {
        text::check_name("a user's name", &name)?;
    }
    Ok(Actor { name, is_admin: caller.is_admin() })
}

async fn control(gcs: &Gcs, caller: &Caller, run: Option<RunRef>, control: Control) -> Result<Run, Status> {
    let RunRef { id, by } = run.unwrap_or_default();
    let (id, actor) = (
        gcs.catalog(caller).fetch(&id).await.and_then(|run| require_owner(caller, &run).map(|()| run.id))?,
        actor(caller, by)?,
    );
    if let Some(changed) = gcs.runs().request(|runs, turn| runs.control(id, &actor, control.clone(), turn)).await?? {
        return Ok(changed);
    }
    let ended = gcs.catalog(caller).fetch(&id.to_string()).await?.describe();
    match control {
        Control::Cancel | Control::CancelTask(_) => Ok(ended),
        Control::Release => Err(not_held(id)),
        _ => Err(has_ended(&ended)),
    }
}

fn has_ended(run: &Run) -> Status {
    Status::failed_precondition(format!(
        "run {:.8} has ended as {}; `muster rerun` starts another",
        run.id,
        run.state().word()
    ))
}

async fn cancel_all(gcs: Arc<Gcs>, caller: Caller, request: CancelRunsRequest) -> Result<CancelRunsReply, Status> {
    let actor = actor(&caller, request.by)?;
    let owner = if request.owner.is_empty() { actor.name.clone() } else { request.owner };
    if !actor.is_admin && owner != actor.name {
        return Err(Status::permission_denied(format!(
            "only an admin may cancel the runs of {}",
            text::excerpt(&owner)
        )));
    }
    let (stored, theirs) = (gcs.runs().stored(), owner.clone());
    // Those that wait go first, so that none starts in the place of another, and each before those that it waits for.
    let mut runs = run_blocking(move || {
        let runs = stored.runs.in_order(.., false).rev().filter(|run| run.spec.owner == theirs);
        Vec::from_iter(runs.map(|run| ((run.state() == RunState::Running, run.spec.array.is_none()), run.id)))
    })
    .await?;
    runs.sort_by_key(|(order, _)| *order);
    let mut cancelled = 0;
    for some in runs.chunks(CANCELS_PER_TURN) {
        let cancelling = gcs.runs().request(|runs, turn| {
            some.iter()
                .filter(|(_, id)| matches!(runs.control(*id, &actor, Control::Cancel, turn), Ok(Some(_))))
                .count()
        });
        cancelled += cancelling.await? as u64;
    }
    Ok(CancelRunsReply { owner, cancelled })
}

async fn release(gcs: Arc<Gcs>, caller: Caller, request: ReleaseRunsRequest) -> Result<ReleaseRunsReply, Status> {
    let mut released = 0;
    match request.runs {
        Some(Which::Id(id)) => {
            control(&gcs, &caller, Some(RunRef { id, by: request.by }), Control::Release).await?;
            released = 1;
        }
        Some(Which::All(true)) if !caller.is_admin() => {
            return Err(Status::permission_denied("only an admin may release every run: name your own"));
        }
        Some(Which::All(true)) => {
            let by = actor(&caller, request.by)?.name;
            while let more @ 1.. = gcs.runs().request(|runs, turn| runs.release_some(&by, turn)).await? {
                released += more;
            }
        }
        _ => return Err(Status::invalid_argument("name a run, or ask for all")),
    }
    Ok(ReleaseRunsReply { released: released as u64 })
}

async fn signal(
    gcs: Arc<Gcs>,
    caller: Caller,
    SignalRunRequest { id, signal }: SignalRunRequest,
) -> Result<SignalRunReply, Status> {
    require!(signals::exists(signal), "there is no signal {signal}");
    let catalog = gcs.catalog(&caller);
    let run = catalog.fetch(&id).await?;
    require_owner(&caller, &run)?;
    match run.state() {
        RunState::Running => {}
        RunState::Pending => return Err(Status::failed_precondition(format!("run {:.8} has not started", run.id))),
        _ => return Err(has_ended(&run.describe())),
    }
    let (gcs, node_list) = (&gcs, &gcs.core.host.nodes());
    let calls = stream::iter(catalog.running_leases(&run)).map(|(node, lease_ids)| async move {
        let entry = node_list.live(&node).ok_or_else(|| rpc::unavailable("a node is out of touch"))?;
        let request = SignalLeasesRequest { node_id: node.bytes(), lease_ids, signal };
        let channel = gcs.dispatcher.borrow_channel(entry);
        let reply = channel.call_within(SIGNAL_DEADLINE, raylet::SIGNAL_LEASES, &request).await;
        gcs.dispatcher.return_channel(node, channel);
        reply.map_err(|status| match status.code() {
            Code::Unimplemented => Status::unknown(format!("node {} needs release 0.3.0", entry.name)),
            _ => Status::unknown(format!("node {}: {}", entry.name, status.message())),
        })
    });
    let replies = calls.buffer_unordered(NODES_SIGNALLED_AT_ONCE).collect::<Vec<_>>().await;
    let commands = replies.iter().flatten().map(|reply| reply.commands).sum::<u64>();
    // Not as unavailable, or a client would repeat it, and signal the others twice.
    match replies.into_iter().find_map(Result::err) {
        Some(failure) => Err(Status::aborted(format!(
            "only {} got it: {}",
            text::count(commands as usize, "command"),
            failure.message()
        ))),
        None => Ok(SignalRunReply { commands }),
    }
}
