//! One node's poll. A list of leases, or word of the reporting mode, goes out in its place, so all keep to one pace.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::rpc::Channel;
use muster_common::{NodeId, Time};
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::exchange::Exchange;
use super::inbox::Inbox;
use crate::nodes::poller::{Failure, Outcome, Probe};

/// A large list gets the time to cross a link of this speed.
const SLOWEST_BYTES_PER_SECOND: f64 = 32_000.0;

pub(super) struct Link {
    pub node: NodeId,
    state: Mutex<LinkState>,
    exchange: Weak<Exchange>,
}

struct LinkState {
    channel: Channel,
    /// The newest list of leases, until the node has it.
    outbox: Option<Arc<SetLeasesRequest>>,
    /// The generation of the last reporting mode that the node has acknowledged.
    told_generation: u64,
    /// As the machine was last told.
    is_answering: bool,
    /// The latest reading of the node's clock that it has sent.
    clock_ms: u64,
    /// The poller has found it dead.
    is_condemned: bool,
    /// Pokes the poller whenever the node says that it has news.
    news_watch: Option<AbortOnDropHandle<Result<(), Status>>>,
}

impl Link {
    pub fn new(node: NodeId, channel: Channel, exchange: &Arc<Exchange>) -> Arc<Self> {
        let state = LinkState {
            channel,
            outbox: None,
            told_generation: 0,
            is_answering: true,
            clock_ms: 0,
            is_condemned: false,
            news_watch: None,
        };
        Arc::new(Self { node, state: Mutex::new(state), exchange: Arc::downgrade(exchange) })
    }

    pub fn channel(&self) -> Channel {
        self.state.lock().channel.clone()
    }

    pub fn is_condemned(&self) -> bool {
        self.state.lock().is_condemned
    }

    pub fn redirect(&self, channel: Channel) {
        let mut state = self.state.lock();
        state.news_watch = None;
        std::mem::replace(&mut state.channel, channel).close();
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.news_watch = None;
        state.channel.close();
    }

    /// Returns whether the node is answering. If it is not, its next poll is soon enough.
    pub fn post(&self, list: SetLeasesRequest) -> bool {
        let mut state = self.state.lock();
        state.outbox = Some(Arc::new(list));
        state.is_answering
    }

    pub async fn notify(&self, standing: Standing, deadline: Duration) -> Result<NotifyReply, Status> {
        let request = NotifyRequest { node_id: self.node.bytes(), standing: Some(standing) };
        self.channel().call_within(deadline, raylet::NOTIFY, &request).await
    }

    async fn poll_once(&self, exchange: &Exchange, deadline: Duration) -> Result<Outcome, Status> {
        let outbox = self.state.lock().outbox.clone();
        let reporting = exchange.reporting.current();
        // The rarer calls are boxed, or every poll would carry their size.
        match outbox {
            Some(list) if exchange.core.journal.holds_leader_lease() => {
                Box::pin(self.set_leases(exchange, list, deadline)).await
            }
            _ if reporting.mode() == ReportingMode::Push => Box::pin(self.listen(exchange, reporting, deadline)).await,
            _ => self.pull(exchange, deadline).await,
        }
    }

    /// For after a poll that succeeded, so that it needs no connecting. A node that has never had work has no news.
    fn keep_watching(&self, exchange: &Exchange) {
        let is_pulling = exchange.reporting.current().mode() != ReportingMode::Push;
        let mut state = self.state.lock();
        state.news_watch.take_if(|news_watch| !is_pulling || news_watch.is_finished());
        let has_leases = || exchange.core.reports.get(&self.node).is_some_and(|it| !it.report.leases.is_empty());
        if state.news_watch.is_some() || !is_pulling || !has_leases() {
            return;
        }
        let (node, channel, core) = (self.node, state.channel.clone(), exchange.core.clone());
        state.news_watch = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut news = channel
                .stream(raylet::AWAIT_NEWS, &NodeIdentity { node_id: node.bytes(), ..NodeIdentity::default() })
                .await?;
            while news.next().await?.is_some() {
                core.poller.poke(node);
            }
            Ok(())
        })));
    }

    async fn pull(&self, exchange: &Exchange, deadline: Duration) -> Result<Outcome, Status> {
        let known_version = exchange.core.reports.get(&self.node).map_or(0, |latest| latest.report.version);
        let request = ResourceReportRequest {
            node_id: self.node.bytes(),
            known_version,
            vouched_at_ms: self.renewal(exchange),
            check_in_after_ms: exchange.check_in_after_ms(),
            epoch: exchange.core.epoch,
        };
        let reply = self.channel().call_within(deadline, raylet::REQUEST_RESOURCE_REPORT, &request).await?;
        self.take(reply, exchange)
    }

    /// The reading of the node's clock from which its permit is renewed, or 0 for no renewal. A GCS that may have been
    /// replaced cannot know that the node has not been found dead.
    fn renewal(&self, exchange: &Exchange) -> u64 {
        let clock_ms = self.state.lock().clock_ms;
        if exchange.core.journal.holds_leader_lease() { clock_ms } else { 0 }
    }

    fn take(&self, reply: ResourceReportReply, exchange: &Exchange) -> Result<Outcome, Status> {
        self.state.lock().clock_ms = reply.clock_ms;
        Ok(if exchange.receive(self.node, reply.report)? { Outcome::Changed } else { Outcome::Unchanged })
    }

    /// The reply is a report, so this serves as the poll.
    async fn set_leases(
        &self,
        exchange: &Exchange,
        list: Arc<SetLeasesRequest>,
        deadline: Duration,
    ) -> Result<Outcome, Status> {
        let deadline = deadline + Duration::from_secs_f64(list.encoded_len() as f64 / SLOWEST_BYTES_PER_SECOND);
        let list = SetLeasesRequest { vouched_at_ms: self.renewal(exchange), ..(*list).clone() };
        let reply = self.channel().call_within(deadline, raylet::SET_LEASES, &list).await?;
        let order = |sequence: Option<Sequence>| sequence.map(|Sequence { epoch, number }| (epoch, number));
        let applied = order(reply.report.as_ref().and_then(|report| report.applied));
        self.take(reply, exchange)?;
        self.state.lock().outbox.take_if(|newest| order(newest.sequence) <= applied);
        Ok(Outcome::Changed)
    }

    /// In push mode the poll is a look at when it last pushed. The node is called only to tell it the mode, or
    /// when it has fallen silent, since how that call fails tells a crash from a hang.
    async fn listen(&self, exchange: &Exchange, reporting: Reporting, deadline: Duration) -> Result<Outcome, Status> {
        let latest = exchange.core.reports.get(&self.node);
        let ago = latest.map_or(Duration::MAX, |latest| Time::now() - latest.confirmed);
        let was_told = self.state.lock().told_generation == reporting.generation;
        if was_told && ago <= 2 * exchange.policy.idle_period {
            return Ok(Outcome::Heard { ago });
        }
        self.notify(exchange.standing_as(State::Member), deadline).await?;
        self.state.lock().told_generation = reporting.generation;
        self.channel().disconnect();
        Ok(if was_told {
            Outcome::Failed(Failure { is_gone: false, error: "it answers, but pushes no report".into() })
        } else {
            Outcome::Heard { ago: Duration::ZERO }
        })
    }
}

/// Tells the machine when a node stops or starts answering. It does so when dropped, since a poll may be abandoned.
struct Contact<'a> {
    link: &'a Link,
    inbox: &'a Inbox,
    is_answering: bool,
}

impl Drop for Contact<'_> {
    fn drop(&mut self) {
        let mut state = self.link.state.lock();
        if !self.is_answering {
            state.news_watch = None;
        }
        if state.is_answering != self.is_answering {
            state.is_answering = self.is_answering;
            self.inbox.add_contact(self.link.node, self.is_answering);
        }
    }
}

impl Probe for Link {
    fn poll(self: Arc<Self>, deadline: Duration) -> BoxFuture<'static, Outcome> {
        let poll = async move {
            let Some(exchange) = self.exchange.upgrade() else { return Outcome::NotSent };
            let mut contact = Contact { link: &self, inbox: &exchange.inbox, is_answering: false };
            let outcome = self.poll_once(&exchange, deadline).await.unwrap_or_else(Outcome::from);
            contact.is_answering = !matches!(outcome, Outcome::Failed(_) | Outcome::NotSent);
            if contact.is_answering {
                self.keep_watching(&exchange);
            }
            outcome
        };
        poll.boxed()
    }

    fn on_death(&self, death: Death) {
        self.state.lock().is_condemned = true;
        if let Some(exchange) = self.exchange.upgrade() {
            exchange.machine.on_event(|runs, turn| runs.mark_dead(self.node, death, turn));
        }
    }
}
