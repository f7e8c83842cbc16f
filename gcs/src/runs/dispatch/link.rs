//! One node's turn in the poller's schedule, in either reporting mode.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::rpc::Channel;
use muster_common::{NodeId, Time};
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use tonic::Status;

use super::Dispatcher;
use crate::nodes::Member;
use crate::nodes::poller::{Failure, Outcome, Probe};

pub(super) struct Link {
    pub node: NodeId,
    pub channel: Channel,
    /// The generation of the last reporting mode that the node has acknowledged.
    told: AtomicU64,
    dispatcher: Weak<Dispatcher>,
}

impl Link {
    pub fn new(member: &Member, dispatcher: &Arc<Dispatcher>) -> Arc<Self> {
        let channel = dispatcher.channel_to(member);
        Arc::new(Self { node: member.id, channel, told: AtomicU64::new(0), dispatcher: Arc::downgrade(dispatcher) })
    }

    pub async fn notify(&self, standing: Standing, deadline: Duration) -> Result<NotifyReply, Status> {
        let request = NotifyRequest { node_id: self.node.bytes(), standing: Some(standing) };
        self.channel.call_within(deadline, raylet::NOTIFY, &request).await
    }

    async fn pull(&self, dispatcher: &Dispatcher, deadline: Duration) -> Result<Outcome, Status> {
        let known_version = dispatcher.core.reports.get(&self.node).map_or(0, |latest| latest.report.version);
        let request = ResourceReportRequest { node_id: self.node.bytes(), known_version };
        let reply = self.channel.call_within(deadline, raylet::REQUEST_RESOURCE_REPORT, &request).await?;
        Ok(if dispatcher.receive(self.node, reply.report)? { Outcome::Changed } else { Outcome::Unchanged })
    }

    /// In push mode the node's turn in the schedule is a look at when it last pushed. The node is called only to
    /// tell it the mode, or when it has fallen silent, since how that call fails tells a crash from a hang.
    async fn listen(
        &self,
        dispatcher: &Dispatcher,
        reporting: Reporting,
        deadline: Duration,
    ) -> Result<Outcome, Status> {
        let ago =
            dispatcher.core.reports.get(&self.node).map_or(Duration::MAX, |latest| Time::now() - latest.confirmed);
        let was_told = self.told.load(Relaxed) == reporting.generation;
        if was_told && ago <= 2 * dispatcher.policy.idle_period {
            return Ok(Outcome::Heard { ago });
        }
        self.notify(Standing { state: State::Member.into(), reporting: Some(reporting) }, deadline).await?;
        self.told.store(reporting.generation, Relaxed);
        self.channel.disconnect();
        Ok(match was_told {
            true => Outcome::Failed(Failure { is_gone: false, error: "it answers, but pushes no report".into() }),
            false => Outcome::Heard { ago: Duration::ZERO },
        })
    }
}

impl Probe for Link {
    fn poll(self: Arc<Self>, deadline: Duration) -> BoxFuture<'static, Outcome> {
        let Some(dispatcher) = self.dispatcher.upgrade() else { return std::future::ready(Outcome::NotSent).boxed() };
        match dispatcher.reporting() {
            push if push.mode() == ReportingMode::Push => {
                async move { self.listen(&dispatcher, push, deadline).await.unwrap_or_else(Outcome::from) }.boxed()
            }
            _ => async move { self.pull(&dispatcher, deadline).await.unwrap_or_else(Outcome::from) }.boxed(),
        }
    }

    fn on_death(&self, death: Death) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.machine.on_event(|runs, turn| runs.mark_dead(self.node, death, turn));
        }
    }
}
