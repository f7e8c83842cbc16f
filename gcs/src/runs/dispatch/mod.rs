//! Where the [`Runs`] machine meets Muster's own nodes: its effects go out, and their reports come in.

mod ends;
mod followers;
mod link;
mod reporting;

use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use muster_common::rpc::{Channel, Dialer};
use muster_common::{NodeId, Time};
use muster_proto::v1::event::Change;
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use parking_lot::Mutex;
use tonic::Status;

use self::ends::StoredEnds;
use self::followers::Followers;
use self::link::Link;
use crate::machine::{Driver, while_alive};
use crate::nodes::Member;
use crate::nodes::poller::{Policy, Purpose};
use crate::nodes::reports::Report;
use crate::runs::{self, Effect, Runs};
use crate::store::Contents;
use crate::{Core, Settings};

pub struct Dispatcher {
    core: Arc<Core>,
    pub machine: Arc<Driver<Runs>>,
    pub followers: Arc<Followers>,
    /// The nodes whose joining, and not yet their death, is durable.
    links: DashMap<NodeId, Arc<Link>>,
    reporting: Mutex<Reporting>,
    stored_ends: Mutex<StoredEnds>,
    dialer: Dialer,
    policy: Policy,
}

impl Dispatcher {
    pub fn start(
        core: Arc<Core>,
        settings: &Settings,
        dialer: Dialer,
        contents: &mut Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let policy = settings.raylet_policy()?;
        let reporting = Mutex::new(reporting::at_start(&core, settings, &policy, contents));
        let machine = Runs::new(runs::Config {
            epoch: core.epoch,
            patience: settings.overtake_for,
            max_unfinished: settings.max_unfinished_runs,
            max_finished: settings.max_finished_runs,
            seed: fastrand::u64(..),
        });
        let dispatcher = Arc::new_cyclic(|this: &Weak<Self>| Self {
            machine: Driver::new(core.host.clone(), machine, while_alive(this, Self::perform)),
            core,
            followers: Arc::default(),
            links: DashMap::new(),
            reporting,
            stored_ends: Mutex::new(StoredEnds::before(Time::now())),
            dialer,
            policy,
        });
        dispatcher.machine.restore(|runs, turn| runs.restore(contents, turn))?;
        tokio::spawn(dispatcher.machine.clone().keep_time());
        Ok(dispatcher)
    }

    /// Readers see the machine's state, which may be ahead of the store. Clients act on a run's end, so that waits.
    pub async fn once_stored(&self, run: Run) -> Result<Run, Status> {
        if !self.stored_ends.lock().covers(&run) {
            self.core.journal.flush().await?;
        }
        Ok(run)
    }

    pub fn standing(&self, node: &NodeId) -> Standing {
        let was_removed = || self.core.host.members().get(node).is_some_and(Member::was_removed);
        let state = match self.links.contains_key(node) {
            true => State::Member,
            false if was_removed() => State::Removed,
            false => State::Dead,
        };
        Standing { state: state.into(), reporting: Some(self.reporting()) }
    }

    /// Takes a pulled or pushed report; `None` confirms the one held. Returns whether it was news.
    pub fn receive(&self, node: NodeId, report: Option<ResourceReport>) -> Result<bool, Status> {
        let Some(report) = report else {
            self.core.reports.confirm(&node);
            return Ok(false);
        };
        let report = Arc::new(Report::parse(report)?);
        let Some(previous) = self.core.reports.offer(&node, &report) else { return Ok(false) };
        if previous.version == 0 || report.differs_from(&previous) {
            self.machine.on_event(|runs, turn| runs.on_report(node, report, turn));
        }
        Ok(true)
    }

    /// A connection of its own, so that a reader that stalls cannot hold up the node's polls.
    pub fn channel_to(&self, member: &Member) -> Channel {
        let token = self.dialer.token.as_ref().map(|token| token.for_node(&member.id));
        let dialer = Dialer { token, tls: self.dialer.tls.clone().filter(|_| member.tls), ..self.dialer.clone() };
        dialer.channel(member.address.clone())
    }

    fn perform(self: Arc<Self>, effect: Effect) {
        match effect {
            Effect::Joined(member, report) => {
                let link = Link::new(&member, &self);
                self.links.insert(member.id, link.clone());
                self.core.connect_node(member.id, report, [(Purpose::Liveness, self.policy, link as _)]);
            }
            Effect::Gone { node, dismiss } => {
                self.core.disconnect_node(node);
                let Some((_, link)) = self.links.remove(&node) else { return };
                self.core.poller.runtime().clone().spawn(async move {
                    if dismiss {
                        // If this is lost, the raylet learns at its next check-in.
                        let _ = link.notify(self.standing(&node), self.policy.deadline).await;
                    }
                    link.channel.close();
                });
            }
            Effect::SetLeases { node, request, after } => {
                self.core.poller.runtime().clone().spawn(self.set_leases(node, request, after));
            }
            Effect::Changed(run) => {
                self.stored_ends.lock().add(&run);
                self.followers.tell(&run);
                self.core.events.publish(Change::Run(*run));
            }
        }
    }

    async fn set_leases(self: Arc<Self>, node: NodeId, request: SetLeasesRequest, after: Duration) {
        if !after.is_zero() {
            tokio::time::sleep(after).await;
        }
        let Some(link) = self.links.get(&node).map(|link| link.clone()) else { return };
        let reply = link.channel.call_within(self.policy.deadline, raylet::SET_LEASES, &request).await;
        let report = reply.ok().and_then(|report| Report::parse(report).ok()).map(Arc::new);
        let report = report.filter(|report| Some(report.applied) == request.sequence);
        if let Some(report) = &report {
            self.core.reports.offer(&node, report);
            self.core.poller.poke(node);
        }
        self.machine.on_event(|runs, turn| runs.on_leases_set(node, report, turn));
    }
}
