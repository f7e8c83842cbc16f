//! The lists of runs and of nodes, filtered and in pages.

use std::borrow::Cow;
use std::ops::Bound::{Excluded, Unbounded};

use itertools::{Either, Itertools};
use muster_common::rpc::Caller;
use muster_common::{Invalid, NodeId};
use muster_proto::v1::{ListNodesReply, ListNodesRequest, ListRunsReply, ListRunsRequest};
use prost::Message;
use tonic::Status;

use crate::Gcs;
use crate::budget::MIB;
use crate::nodes::NodeEntry;
use crate::placement::Seq;
use crate::runs::{Catalog, Run};
use crate::store::cold::{Direction, in_direction};

/// A page ends once it has this much. A gRPC client takes 4 MiB by default.
const PAGE_BYTES: usize = 2 * MIB;
/// It also ends once this many rows have been looked at, however few of them matched.
const LOOKS_PER_PAGE: usize = 100_000;

/// The living first, and then by name and age.
type NodeOrder<'a> = (bool, &'a str, u64, NodeId);

impl Gcs {
    pub(crate) fn list_runs(&self, request: &ListRunsRequest) -> Result<ListRunsReply, Status> {
        self.search_runs(request, |_| true)
    }

    /// Those of the listing that are also `wanted`.
    pub(crate) fn search_runs(
        &self,
        request: &ListRunsRequest,
        wanted: impl Fn(&Run) -> bool,
    ) -> Result<ListRunsReply, Status> {
        // Read first: a change between the two is then replayed, not missed.
        let revision = self.core.events.revision();
        let catalog = self.catalog(&Caller::Anonymous);
        let last = match &*request.page_token {
            "" => Unbounded,
            token => Excluded(token.parse::<Seq>().map_err(|_| bad_token())?),
        };
        let (seqs, direction) = match request.newest_first {
            true => ((Unbounded, last), Direction::Descending),
            false => ((last, Unbounded), Direction::Ascending),
        };
        let with_finished = match request.states[..] {
            [] => request.include_finished,
            _ => request.states().any(|state| state.is_final()),
        };
        let name = Some(&*request.name).filter(|name| !name.is_empty());
        let ordered = if with_finished && request.page_size > 0 {
            Either::Left(catalog.in_order(name, seqs, direction)?)
        } else {
            let in_memory = in_direction(catalog.in_memory().in_order(seqs, with_finished), direction);
            Either::Right(in_memory.map(|run| Ok(Cow::Borrowed(run))))
        };
        let is_on = if request.node_now { Catalog::is_now_on } else { Catalog::is_on };
        let describe = |run: &Cow<Run>| {
            let matches = (request.states.is_empty() || request.states().any(|state| state == run.state()))
                && name.is_none_or(|name| name == run.spec.name)
                && (request.owner.is_empty() || request.owner == run.spec.owner)
                && (request.until_at_ms == 0 || run.submitted_at_ms < request.until_at_ms)
                && (!run.state().is_final() || run.ended_at_ms >= request.since_at_ms)
                && wanted(run)
                && (request.node.is_empty() || is_on(&catalog, run, &request.node));
            matches.then(|| catalog.describe(run, &self.core.reports))
        };
        let (runs, next_page_token) =
            ordered.process_results(|runs| page(runs, request.page_size, describe, |run| run.seq.to_string()))?;
        Ok(ListRunsReply { runs, revision, next_page_token })
    }

    pub(crate) fn list_nodes(&self, request: &ListNodesRequest) -> Result<ListNodesReply, Status> {
        let revision = self.core.events.revision();
        let node_list = self.core.host.nodes();
        let last = match &*request.page_token {
            "" => None,
            token => Some(parse_node_token(token).ok_or_else(bad_token)?),
        };
        let mut matching = Vec::from_iter(node_list.all().filter(|entry| {
            (request.states.is_empty() || request.states().any(|state| state == entry.state()))
                && (request.name.is_empty() || request.name == entry.name)
                && Some(order_of(entry)) > last
        }));
        matching.sort_unstable_by_key(|entry| order_of(entry));
        let silences = self.core.poller.silences();
        let describe = |entry: &&NodeEntry| {
            let failed_polls = silences.get(&entry.id).cloned().unwrap_or_default();
            let described = entry.describe_with(self.core.reports.get(&entry.id), failed_polls);
            Some(muster_proto::v1::Node { superseded: node_list.is_superseded(entry), ..described })
        };
        let (nodes, next_page_token) = page(matching.into_iter(), request.page_size, describe, |it| node_token(it));
        Ok(ListNodesReply { nodes, revision, next_page_token })
    }
}

/// Returns one page of the rows that have a description, and a token if more follow. A `size` of 0 asks for everything.
fn page<Row, Shown: Message>(
    rows: impl Iterator<Item = Row>,
    size: u32,
    describe: impl Fn(&Row) -> Option<Shown>,
    token: impl Fn(&Row) -> String,
) -> (Vec<Shown>, String) {
    let mut rows = rows.peekable();
    let (mut page, mut bytes, mut looks) = (Vec::new(), 0, 0);
    while let Some(row) = rows.next() {
        looks += 1;
        if let Some(shown) = describe(&row) {
            bytes += page.push_mut(shown).encoded_len();
        }
        let is_full = size > 0 && (page.len() == size as usize || bytes >= PAGE_BYTES || looks == LOOKS_PER_PAGE);
        if is_full && rows.peek().is_some() {
            return (page, token(&row));
        }
    }
    (page, String::new())
}

fn order_of(entry: &NodeEntry) -> NodeOrder<'_> {
    (entry.death.is_some(), &entry.name, entry.joined_at_ms, entry.id)
}

fn node_token(entry: &NodeEntry) -> String {
    let (is_dead, name, joined_at, id) = order_of(entry);
    format!("{is_dead} {joined_at} {id} {name}")
}

fn parse_node_token(token: &str) -> Option<NodeOrder<'_>> {
    let [is_dead, joined_at, id, name] = Vec::from_iter(token.splitn(4, ' ')).try_into().ok()?;
    Some((is_dead.parse().ok()?, name, joined_at.parse().ok()?, NodeId::from_hex(id).ok()?))
}

fn bad_token() -> Invalid {
    Invalid("the page token is not one that this listing gave".into())
}
