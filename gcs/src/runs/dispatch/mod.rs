//! Where the [`Runs`] machine meets Muster's own nodes: its effects go out, and their reports come in.

mod exchange;
mod expiry;
mod followers;
mod inbox;
mod link;
mod pool;
mod reporting;

use std::sync::{Arc, Weak};

use dashmap::DashMap;
use muster_common::NodeId;
use muster_common::metrics::{Histogram, Scrape, exponential_buckets};
use muster_common::rpc::{self, Channel, Dialer};
use muster_common::tls::node_name;
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use tonic::Status;

use self::exchange::Exchange;
use self::followers::Followers;
use self::link::Link;
use self::pool::Pool;
use self::reporting::ReportingSwitch;
use crate::machine::{Driver, while_alive};
use crate::nodes::NodeEntry;
use crate::nodes::poller::Purpose;
use crate::runs::catalog::{Catalog, RecentInputs, Retention};
use crate::runs::controls::Patience;
use crate::runs::effect::Effect;
use crate::runs::machine::{Config, Runs};
use crate::store::Contents;
use crate::{Core, Settings};

pub struct Dispatcher {
    core: Arc<Core>,
    exchange: Arc<Exchange>,
    pub followers: Arc<Followers>,
    pub retention: Retention,
    inputs: Arc<RecentInputs>,
    idle_channels: Pool,
    /// The nodes whose joining, and not yet their death, is durable.
    links: DashMap<NodeId, Arc<Link>>,
    queue_seconds: Histogram,
    dialer: Dialer,
}

impl Dispatcher {
    pub fn start(
        core: Arc<Core>,
        settings: &Settings,
        dialer: Dialer,
        contents: &mut Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let policy = settings.raylet_policy()?;
        let reporting = ReportingSwitch::at_start(&core, settings, &policy, contents);
        let retention = settings.retention(core.journal.keeps_cold_on_disk());
        let machine = Runs::new(Config {
            epoch: core.epoch,
            overtake_for: settings.overtake_for,
            half_life: settings.fair_share_half_life,
            patience: Patience { lost_after: settings.lost_after, least: settings.node_timeout },
            max_unfinished: settings.max_unfinished_runs,
            max_finished: retention.min_runs as usize,
            seed: fastrand::u64(..),
        });
        let dispatcher = Arc::new_cyclic(|this: &Weak<Self>| Self {
            exchange: Arc::new(Exchange {
                core: core.clone(),
                machine: Driver::new(core.host.clone(), machine, while_alive(this, Self::perform)),
                inbox: Arc::default(),
                reporting,
                policy,
            }),
            core,
            followers: Arc::default(),
            retention,
            inputs: Arc::default(),
            idle_channels: Pool::default(),
            links: DashMap::new(),
            queue_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 15)),
            dialer,
        });
        let Exchange { core, machine, inbox, .. } = &*dispatcher.exchange;
        machine.restore(|runs, turn| runs.restore(contents, turn))?;
        tokio::spawn(machine.clone().keep_time());
        let inputs = dispatcher.inputs.clone();
        tokio::spawn(expiry::keep_forgetting(Arc::downgrade(machine), core.journal.clone(), retention, inputs));
        core.poller.runtime().spawn(inbox.clone().keep_delivering(machine.clone()));
        Ok(dispatcher)
    }

    pub fn machine(&self) -> &Driver<Runs> {
        &self.exchange.machine
    }

    pub fn catalog(&self) -> Catalog {
        Catalog::new(self.machine().stored(), &self.core.journal).sharing(self.inputs.clone())
    }

    pub fn reporting(&self) -> Reporting {
        self.exchange.reporting.current()
    }

    pub async fn switch_reporting(self: Arc<Self>, mode: ReportingMode) -> Result<(), Status> {
        let (switch, core) = (self.exchange.reporting.clone(), self.core.clone());
        switch.switch(mode, &core, move || self.links.iter().for_each(|link| self.core.poller.poke(link.node))).await
    }

    /// For a pushed report. `None` confirms the one held.
    pub fn receive(&self, node: NodeId, report: Option<ResourceReport>) -> Result<(), Status> {
        self.exchange.receive(node, report).map(drop)
    }

    pub fn standing(&self, node: &NodeId) -> Standing {
        self.exchange.standing(node)
    }

    /// For a reply that renews the node's permit if it says that the node is alive. So there is none between a verdict of
    /// death and its storing.
    pub fn renewing_standing(&self, node: &NodeId) -> Result<Standing, Status> {
        let (is_condemned, standing) =
            (self.links.get(node).is_some_and(|link| link.is_condemned()), self.standing(node));
        if is_condemned && standing.state() == State::Member {
            return Err(rpc::unavailable("the node has been found dead, and that is being stored"));
        }
        Ok(standing)
    }

    pub fn scrape(&self, scrape: &mut Scrape) {
        scrape.histogram("muster_run_queue_seconds", "How long runs waited to start", &self.queue_seconds);
    }

    /// For a command's input or output. A client that stalls must not hold up the node's polls, or another client.
    pub fn borrow_channel(&self, entry: &NodeEntry) -> Channel {
        self.idle_channels.take(entry.id).unwrap_or_else(|| self.channel_to(entry))
    }

    /// Once no call is open on it.
    pub fn return_channel(&self, node: NodeId, channel: Channel) {
        self.idle_channels.give_back(node, channel);
    }

    /// A connection of its own.
    pub fn channel_to(&self, entry: &NodeEntry) -> Channel {
        let token = self.dialer.token.as_ref().map(|token| token.for_node(&entry.id));
        let tls = self.dialer.tls.clone().filter(|_| entry.tls);
        let tls =
            tls.map(|tls| if entry.certificate_names_the_node { tls.expecting(node_name(&entry.id)) } else { tls });
        Dialer { token, tls, ..self.dialer.clone() }.channel(entry.address.clone())
    }

    fn perform(self: Arc<Self>, effect: Effect) {
        match effect {
            Effect::Joined(entry, report) => {
                let link = Link::new(entry.id, self.channel_to(&entry), &self.exchange);
                self.links.insert(entry.id, link.clone());
                self.core.connect_node(entry.id, report, [(Purpose::Liveness, self.exchange.policy, link as _)]);
            }
            Effect::Moved(entry) => {
                if let Some(link) = self.links.get(&entry.id) {
                    link.redirect(self.channel_to(&entry));
                    self.core.poller.poke(entry.id);
                }
            }
            Effect::Gone { node, dismiss } => {
                self.core.disconnect_node(node);
                let Some((_, link)) = self.links.remove(&node) else { return };
                self.core.poller.runtime().clone().spawn(async move {
                    if dismiss {
                        // If this is lost, the raylet learns at its next check-in.
                        let _ = link.notify(self.standing(&node), self.exchange.policy.deadline).await;
                    }
                    link.close();
                });
            }
            Effect::SetLeases { node, request } => {
                if self.links.get(&node).is_some_and(|link| link.post(request)) {
                    self.core.poller.poke(node);
                }
            }
            Effect::Changed(run) => self.followers.tell(&run),
            Effect::Progressed(run) => {
                if self.followers.has_any_of(&run.id.to_string()) {
                    self.followers.tell(&run.describe());
                }
            }
            Effect::Waited(time) => self.queue_seconds.observe(time.as_secs_f64()),
        }
    }
}
