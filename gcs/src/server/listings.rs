//! The lists of runs and of nodes, filtered and in pages.

use std::ops::Bound::{Excluded, Unbounded};

use muster_common::{Invalid, NodeId};
use muster_proto::v1::{ListNodesReply, ListNodesRequest, ListRunsReply, ListRunsRequest};
use prost::Message;
use tonic::Status;

use crate::Gcs;
use crate::machine::MIB;
use crate::nodes::Member;
use crate::placement::Seq;
use crate::runs::Run;

/// A page ends once it has this much. A gRPC client takes 4 MiB by default.
const PAGE_BYTES: usize = 2 * MIB;

/// The living first, and then by name and age.
type NodeOrder<'a> = (bool, &'a str, u64, NodeId);

impl Gcs {
    pub(crate) fn list_runs(&self, request: &ListRunsRequest) -> Result<ListRunsReply, Status> {
        // Read first: a change between the two is then replayed, not missed.
        let revision = self.core.events.revision();
        let stored = self.runs().stored();
        let last = match &*request.page_token {
            "" => Unbounded,
            token => Excluded(token.parse::<Seq>().map_err(|_| bad_token())?),
        };
        let with_finished = request.include_finished || request.states().any(|state| state.is_final());
        let ordered: Box<dyn Iterator<Item = &Run>> = if request.newest_first {
            Box::new(stored.in_order((Unbounded, last), with_finished).rev())
        } else {
            Box::new(stored.in_order((last, Unbounded), with_finished))
        };
        let matching = ordered.filter(|run| {
            (request.states.is_empty() || request.states().any(|state| state == run.state()))
                && (request.name.is_empty() || request.name == run.spec.name)
                && (request.node.is_empty() || run.is_on(&request.node))
        });
        let (runs, next_page_token) = page(matching, request.page_size, Run::describe, |run| run.seq.to_string());
        Ok(ListRunsReply { runs, revision, next_page_token })
    }

    pub(crate) fn list_nodes(&self, request: &ListNodesRequest) -> Result<ListNodesReply, Status> {
        let revision = self.core.events.revision();
        let members = self.core.host.members();
        let last = match &*request.page_token {
            "" => None,
            token => Some(parse_node_token(token).ok_or_else(bad_token)?),
        };
        let mut matching = Vec::from_iter(members.all().filter(|member| {
            (request.states.is_empty() || request.states().any(|state| state == member.state()))
                && (request.name.is_empty() || request.name == member.name)
                && Some(order_of(member)) > last
        }));
        matching.sort_unstable_by_key(|member| order_of(member));
        let silences = self.core.poller.silences();
        let describe = |member: &Member| {
            member
                .describe_with(self.core.reports.get(&member.id), silences.get(&member.id).cloned().unwrap_or_default())
        };
        let (nodes, next_page_token) = page(matching.into_iter(), request.page_size, describe, node_token);
        Ok(ListNodesReply { nodes, revision, next_page_token })
    }
}

/// Returns one page, and the token of its last row if there are more. A `size` of 0 asks for everything.
fn page<'a, Row: 'a, Shown: Message>(
    rows: impl Iterator<Item = &'a Row>,
    size: u32,
    describe: impl Fn(&Row) -> Shown,
    token: impl Fn(&Row) -> String,
) -> (Vec<Shown>, String) {
    let mut rows = rows.peekable();
    let (mut page, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.next() {
        bytes += page.push_mut(describe(row)).encoded_len();
        let is_full = size > 0 && (page.len() == size as usize || bytes >= PAGE_BYTES);
        if is_full && rows.peek().is_some() {
            return (page, token(row));
        }
    }
    (page, String::new())
}

fn order_of(member: &Member) -> NodeOrder<'_> {
    (member.death.is_some(), &member.name, member.joined_at_ms, member.id)
}

fn node_token(member: &Member) -> String {
    let (is_dead, name, joined_at, id) = order_of(member);
    format!("{is_dead} {joined_at} {id} {name}")
}

fn parse_node_token(token: &str) -> Option<NodeOrder<'_>> {
    let [is_dead, joined_at, id, name] = Vec::from_iter(token.splitn(4, ' ')).try_into().ok()?;
    Some((is_dead.parse().ok()?, name, joined_at.parse().ok()?, NodeId::from_hex(id).ok()?))
}

fn bad_token() -> Invalid {
    Invalid("the page token is not one that this listing gave".into())
}
