//! One run, and the tasks of it that have failed.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Query, State};
use axum::response::Response;
use muster_common::rpc::Caller;
use muster_proto::Word;
use muster_proto::v1::{ListTasksRequest, Task};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::reply::read;
use super::runs::Shown;
use super::trends::Trends;
use crate::Gcs;

const MOST_NODES: usize = 64;
/// Any further causes share one group.
const MOST_CAUSES: usize = 50;
const OTHER_CAUSES: &str = "other causes";
/// Of each group, and of the one that is opened.
const FIRST_TASKS: usize = 5;
const TASKS_A_PAGE: usize = 200;

#[derive(Deserialize)]
pub struct Reference {
    id: String,
}

pub async fn one(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Extension(trends): Extension<Arc<Trends>>,
    Query(Reference { id }): Query<Reference>,
) -> Response {
    read(move || {
        let catalog = gcs.catalog(&caller);
        let run = catalog.find(&id)?;
        let id = run.id.to_string();
        let first_tasks = ListTasksRequest { id: id.clone(), placed_only: true, ..Default::default() };
        let first_tasks = run.spec.array.as_ref().map(|_| catalog.list_tasks(&first_tasks)).transpose()?;
        let first_tasks = first_tasks.unwrap_or_default().tasks;
        let of_tasks = first_tasks.iter().map(|task| &task.node_name).filter(|name| !name.is_empty());
        let task_nodes = BTreeSet::from_iter(of_tasks.chain(catalog.running_places(&run).map(|it| &it.node_name)));
        Ok(json!({
            "run": Shown::from(catalog.describe(&run, &gcs.core.reports)),
            "why": (!run.state().is_final()).then(|| gcs.explain(&caller, &id)).transpose()?,
            "task_nodes": Vec::from_iter(task_nodes.into_iter().take(MOST_NODES)),
            "failed_rank": run.failed_rank(),
            "history": trends.of_run(&run.id),
        }))
    })
    .await
}

#[derive(Deserialize)]
pub struct Failures {
    id: String,
    /// The group that is opened, and the lowest index to list of it.
    cause: Option<String>,
    #[serde(default)]
    first: u32,
}

/// The tasks that failed in one way.
#[derive(Default, Serialize)]
struct Group {
    cause: String,
    count: u64,
    tasks: Vec<Task>,
    /// The index of the first that follows those.
    next: Option<u32>,
}

/// The rarest cause comes first, since the commonest would hide it.
pub async fn failures(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Query(Failures { id, cause: opened, first }): Query<Failures>,
) -> Response {
    read(move || {
        let catalog = gcs.catalog(&caller);
        let mut groups = Vec::new();
        for task in catalog.failed_tasks(&catalog.find(&id)?, 0)? {
            let task = task?;
            let group = group_for(cause_of(&task), &mut groups);
            let (first, most) =
                if opened.as_ref() == Some(&group.cause) { (first, TASKS_A_PAGE) } else { (0, FIRST_TASKS) };
            group.count += 1;
            if group.tasks.len() == most {
                group.next.get_or_insert(task.index);
            } else if task.index >= first {
                group.tasks.push(task);
            }
        }
        groups.sort_by_key(|group| group.count);
        Ok(groups)
    })
    .await
}

fn group_for(cause: String, groups: &mut Vec<Group>) -> &mut Group {
    let is_known = groups.iter().any(|group| group.cause == cause);
    let cause = if is_known || groups.len() < MOST_CAUSES { cause } else { OTHER_CAUSES.into() };
    match groups.iter().position(|group| group.cause == cause) {
        Some(known) => &mut groups[known],
        None => groups.push_mut(Group { cause, ..Group::default() }),
    }
}

fn cause_of(task: &Task) -> String {
    let ending = task.exit_code.map_or_else(|| task.state().word(), |code| format!("exit code {code}"));
    if task.message.is_empty() { ending } else { format!("{ending}: {}", task.message) }
}
