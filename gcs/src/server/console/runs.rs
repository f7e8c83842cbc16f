//! Lists of runs.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{self, ListRunsRequest, RunState};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::reply::read;
use super::search::{Traits, Words};
use crate::Gcs;
use crate::runs::Run;

pub const PAGE_SIZE: u32 = 25;

/// A run, with what the command line also works out from it.
#[derive(Serialize)]
pub struct Shown {
    #[serde(flatten)]
    run: v1::Run,
    state_word: String,
    command: String,
}

impl From<v1::Run> for Shown {
    fn from(run: v1::Run) -> Self {
        let command = run.spec.as_ref().map(|spec| text::quoted(spec.typed_command())).unwrap_or_default();
        Self { state_word: run.state_word(), command, run }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    words: Words,
    /// A state as users are shown it, or `finished`.
    state: String,
    owner: String,
    /// The name of a node that it runs, or ran, on.
    node: String,
    page: String,
}

/// Unfinished runs come oldest first, and finished ones newest first.
pub async fn list(State(gcs): State<Arc<Gcs>>, Query(search): Query<Search>) -> Response {
    let Search { words, state: word, owner, node, page } = search;
    let may_be_meant = |state: &RunState| match &*word {
        "finished" => state.is_final(),
        "held" | "out of touch" => !state.is_final(),
        word => word == state.word(),
    };
    let states = Vec::from_iter((1..).map_while(|number| RunState::try_from(number).ok()).filter(may_be_meant));
    let is_history = states.iter().all(|state| state.is_final());
    let request = ListRunsRequest {
        states: states.into_iter().map(Into::into).collect(),
        include_finished: is_history,
        newest_first: is_history,
        node_now: !is_history,
        owner,
        node,
        page_size: PAGE_SIZE,
        page_token: page,
        ..ListRunsRequest::default()
    };
    let is_wanted = move |run: &Run| {
        let is_in_state = match &*word {
            "held" => run.is_held(),
            "out of touch" => run.out_of_touch.is_some(),
            _ => true,
        };
        is_in_state && words.are_in(|| traits_of(run))
    };
    read(move || {
        let page = gcs.search_runs(&request, is_wanted)?;
        Ok(json!({ "runs": Vec::from_iter(page.runs.into_iter().map(Shown::from)), "next": page.next_page_token }))
    })
    .await
}

fn traits_of(run: &Run) -> Traits<'_> {
    Traits {
        id: run.id.to_string(),
        texts: run.spec.typed_command().iter().chain([&run.spec.name]).map(String::as_str).collect(),
        fields: vec![("owner", &run.spec.owner)],
    }
}
