//! Ray's jobs, actors and placement groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use muster_common::NodeId;
use muster_common::rpc::Caller;
use muster_proto::v1::RayWork;
use serde::Deserialize;
use serde_json::json;

use super::reply::read;
use super::search::{Traits, Words};
use crate::{Gcs, Scope};

const MOST_OF_A_KIND: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    words: Words,
    /// An id.
    node: Option<String>,
}

pub async fn list(State(gcs): State<Arc<Gcs>>, Query(Search { words, node }): Query<Search>) -> Response {
    read(move || {
        let is_wanted =
            |work: &RayWork| node.iter().all(|node| work.nodes.contains(node)) && words.are_in(|| traits_of(work));
        let work = find(&gcs, &is_wanted);
        Ok(json!({ "node_names": node_names(&gcs, &work), "work": work, "most": MOST_OF_A_KIND }))
    })
    .await
}

#[derive(Deserialize)]
pub struct Reference {
    id: String,
}

/// With a group come its actors.
pub async fn one(State(gcs): State<Arc<Gcs>>, Query(Reference { id }): Query<Reference>) -> Response {
    read(move || {
        let why = gcs.explain(&Caller::Anonymous, &id)?;
        let work = find(&gcs, &|work| work.id == why.id || work.group == why.id);
        Ok(json!({ "node_names": node_names(&gcs, &work), "work": work, "most": MOST_OF_A_KIND, "why": why }))
    })
    .await
}

fn find(gcs: &Gcs, is_wanted: &dyn Fn(&RayWork) -> bool) -> Vec<RayWork> {
    gcs.provider.iter().flat_map(|ray| ray.work(Scope::Live, is_wanted, MOST_OF_A_KIND)).collect()
}

fn traits_of(work: &RayWork) -> Traits<'_> {
    Traits { id: work.id.clone(), texts: vec![&work.name, &work.state, &work.detail], fields: Vec::new() }
}

/// By id.
fn node_names(gcs: &Gcs, work: &[RayWork]) -> BTreeMap<String, String> {
    let node_list = gcs.core.host.nodes();
    let name = |id: &String| Some((id.clone(), node_list.get(&NodeId::from_hex(id).ok()?)?.name.clone()));
    work.iter().flat_map(|work| &work.nodes).filter_map(name).collect()
}
