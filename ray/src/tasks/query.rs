//! `GetTaskEvents`.

use muster_common::{Invalid, require};
use muster_proto::ray::get_task_events_request::Filters;
use muster_proto::ray::{
    self, FilterPredicate, GetTaskEventsReply, GetTaskEventsRequest, TaskInfoEntry, TaskStateUpdate, TaskStatus,
    TaskType,
};

use super::store::{AttemptStore, Dropped};
use crate::ids::{JobId, TaskId};
use crate::wire::decoded;

const EQUAL: i32 = FilterPredicate::Equal as i32;

/// Newest first.
pub fn answer(store: &AttemptStore, request: GetTaskEventsRequest) -> Result<GetTaskEventsReply, Invalid> {
    let filters = request.filters.unwrap_or_default();
    check_predicates(&filters)?;
    let only_job = filters.job_filters.iter().find(|filter| filter.predicate == EQUAL).map(|filter| &filter.job_id);
    let only_task = filters
        .task_filters
        .iter()
        .find(|filter| filter.predicate == EQUAL)
        .and_then(|filter| TaskId::parse(&filter.task_id).ok());
    let is_of_job = |job: &JobId| only_job.is_none_or(|only| *only == job.as_ref());

    let (first, last) = only_task.map_or((TaskId::MIN, TaskId::NIL), |task| (task, task));
    let attempts =
        store.attempts.range((first, i32::MIN)..=(last, i32::MAX)).filter(|(_, attempt)| is_of_job(&attempt.job));
    let mut candidates = Vec::from_iter(attempts.map(|(_, attempt)| (attempt.arrival, &attempt.events)));
    let counts = store.dropped.range(..).filter(|(job, _)| only_task.is_none() && is_of_job(job));
    let mut dropped = counts.fold(Dropped::default(), |sum, (_, more)| sum.plus(*more));

    candidates.sort_unstable_by_key(|(arrival, _)| std::cmp::Reverse(*arrival));
    let limit = request.limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
    let mut reply = GetTaskEventsReply { num_total_stored: candidates.len() as i64, ..Default::default() };
    for events in candidates.iter().map(|(_, events)| decoded::<ray::TaskEvents>(events)) {
        if !passes(&filters, &events) {
            reply.num_filtered_on_gcs += 1;
        } else if reply.events_by_task.len() < limit {
            reply.events_by_task.push(events);
        } else {
            reply.num_truncated += 1;
            let profile_events = events.profile_events.map_or(0, |profile| profile.events.len() as i32);
            dropped = dropped.plus(Dropped { attempts: events.state_updates.is_some().into(), profile_events });
        }
    }
    reply.num_status_task_events_dropped = dropped.attempts;
    reply.num_profile_task_events_dropped = dropped.profile_events;
    Ok(reply)
}

fn check_predicates(filters: &Filters) -> Result<(), Invalid> {
    let mut predicates = (filters.job_filters.iter().map(|filter| filter.predicate))
        .chain(filters.task_filters.iter().map(|filter| filter.predicate))
        .chain(filters.actor_filters.iter().map(|filter| filter.predicate))
        .chain(filters.task_name_filters.iter().map(|filter| filter.predicate))
        .chain(filters.state_filters.iter().map(|filter| filter.predicate));
    require!(
        predicates.all(|predicate| FilterPredicate::try_from(predicate).is_ok()),
        "a filter has an unknown predicate"
    );
    Ok(())
}

fn passes(filters: &Filters, events: &ray::TaskEvents) -> bool {
    let Some(info) = events.task_info.as_ref().map(decoded::<TaskInfoEntry>) else { return false };
    let holds = |predicate: i32, is_equal: bool| is_equal == (predicate == EQUAL);
    let state = || {
        let reached = events.state_updates.as_ref().map(decoded::<TaskStateUpdate>).unwrap_or_default().state_ts_ns;
        reached.into_keys().rev().find_map(|state| TaskStatus::try_from(state).ok()).unwrap_or_default().as_str_name()
    };
    !(filters.exclude_driver() && info.r#type() == TaskType::DriverTask)
        && filters.job_filters.iter().all(|filter| holds(filter.predicate, filter.job_id == events.job_id))
        && filters.task_filters.iter().all(|filter| holds(filter.predicate, filter.task_id == events.task_id))
        && filters.actor_filters.iter().all(|filter| holds(filter.predicate, filter.actor_id == info.actor_id()))
        && filters
            .task_name_filters
            .iter()
            .all(|filter| holds(filter.predicate, filter.task_name.eq_ignore_ascii_case(&info.name)))
        && filters
            .state_filters
            .iter()
            .all(|filter| holds(filter.predicate, filter.state.eq_ignore_ascii_case(state())))
}
