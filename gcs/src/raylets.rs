//! The driver of the [`Runs`] machine: it carries out the machine's effects, and brings it the nodes' reports.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::rpc::{Channel, Dialer};
use muster_common::{NodeId, Time, time};
use muster_proto::v1::event::Change;
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use parking_lot::Mutex;
use tonic::Status;

use crate::followers::Followers;
use crate::membership::Member;
use crate::owner::Owner;
use crate::poller::{Failure, Outcome, Policy, Probe};
use crate::reports::Report;
use crate::runs::{self, Effect, Runs};
use crate::store::{Contents, META, Write};
use crate::{Core, Settings};

const REPORTING_KEY: &str = "reporting";

pub struct Raylets {
    core: Arc<Core>,
    pub owner: Owner<Runs>,
    pub followers: Arc<Followers>,
    /// The nodes whose joining, and not yet their death, is durable.
    links: DashMap<NodeId, Arc<Link>>,
    reporting: Mutex<Reporting>,
    /// Every run that ended up to this Unix time in ms is durably ended.
    ends_stored_until: AtomicU64,
    dialer: Dialer,
    policy: Policy,
}

struct Link {
    node: NodeId,
    channel: Channel,
    /// The generation of the last reporting mode that the node has acknowledged.
    told: AtomicU64,
    raylets: Weak<Raylets>,
}

impl Raylets {
    pub fn start(
        core: Arc<Core>,
        settings: &Settings,
        dialer: Dialer,
        contents: &mut Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let policy = settings.raylet_policy()?;
        let stored = contents.text(META, REPORTING_KEY).and_then(ReportingMode::from_str_name);
        let mode = settings.resource_reporting.map(Into::into).or(stored).unwrap_or(ReportingMode::Pull);
        // A flag overrides a stored switch for good, so that dropping the flag later means the default.
        if settings.resource_reporting.is_some() {
            core.journal.submit(vec![Write::delete(META, REPORTING_KEY)], || ());
        }
        let reporting = Reporting {
            mode: mode.into(),
            generation: core.epoch,
            period_ms: time::millis(policy.period),
            idle_period_ms: time::millis(policy.idle_period),
        };
        let machine = Runs::new(runs::Config {
            epoch: core.epoch,
            patience: settings.overtake_for,
            max_unfinished: settings.max_unfinished_runs,
            max_finished: settings.max_finished_runs,
            seed: fastrand::u64(..),
        });
        let raylets = Arc::new_cyclic(|this: &Weak<Self>| {
            let (owner, reporting) =
                (Owner::new(core.clone(), machine, this.clone(), Self::perform), Mutex::new(reporting));
            Self {
                core,
                owner,
                followers: Arc::default(),
                links: DashMap::new(),
                reporting,
                ends_stored_until: Time::now().unix_ms().into(),
                dialer,
                policy,
            }
        });
        raylets.owner.apply(|runs, turn| runs.restore(contents, turn))?;
        let timekeeper = raylets.clone();
        tokio::spawn(async move { timekeeper.owner.keep_time().await });
        Ok(raylets)
    }

    pub fn reporting(&self) -> Reporting {
        *self.reporting.lock()
    }

    pub async fn switch_reporting(self: Arc<Self>, mode: ReportingMode) -> Result<(), Status> {
        let journal = self.core.journal.clone();
        journal.admit(0).await?;
        journal.submit(vec![Write::put(META, REPORTING_KEY, mode.as_str_name())], move || {
            let mut reporting = self.reporting.lock();
            if reporting.mode() != mode {
                *reporting = Reporting { mode: mode.into(), generation: reporting.generation + 1, ..*reporting };
                drop(reporting);
                tracing::info!(mode = muster_proto::Word::word(mode), "switched resource reporting");
                self.core.events.publish(Change::Reporting(SwitchReportingRequest { mode: mode.into() }));
                self.links.iter().for_each(|link| self.core.poller.poke((link.node, 0)));
            }
        });
        journal.flush().await
    }

    /// Readers see the machine's state, which may be ahead of the store. Clients act on a run's end, so that waits.
    pub async fn once_stored(&self, run: Run) -> Result<Run, Status> {
        if run.ended_at_ms > self.ends_stored_until.load(Relaxed) {
            self.core.journal.flush().await?;
        }
        Ok(run)
    }

    pub fn standing(&self, node: &NodeId) -> Standing {
        let was_removed = || {
            let membership = self.core.membership.lock();
            membership
                .get(node)
                .and_then(|member| member.death.as_ref())
                .is_some_and(|death| death.cause() == DeathCause::Removed)
        };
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
            self.owner.apply(|runs, turn| runs.on_report(node, report, turn));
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
                tracing::info!(node = ?member.id, name = ?member.name, address = %member.address, "node joined");
                let (node, channel) = (member.id, self.channel_to(&member));
                let link = Arc::new(Link { node, channel, told: AtomicU64::new(0), raylets: Arc::downgrade(&self) });
                self.core.reports.open(node, report);
                self.links.insert(node, link.clone());
                self.core.poller.add((node, 0), self.policy, link);
            }
            Effect::Gone { node, dismiss } => {
                self.core.poller.remove(node);
                self.core.reports.close(&node);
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
                self.ends_stored_until.fetch_max(run.ended_at_ms, Relaxed);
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
            self.core.poller.poke((node, 0));
        }
        self.owner.apply(|runs, turn| runs.on_leases_set(node, report, turn));
    }
}

impl Link {
    async fn notify(&self, standing: Standing, deadline: Duration) -> Result<NotifyReply, Status> {
        let request = NotifyRequest { node_id: self.node.bytes(), standing: Some(standing) };
        self.channel.call_within(deadline, raylet::NOTIFY, &request).await
    }

    async fn pull(&self, raylets: &Raylets, deadline: Duration) -> Result<Outcome, Status> {
        let known_version = raylets.core.reports.get(&self.node).map_or(0, |latest| latest.report.version);
        let request = ResourceReportRequest { node_id: self.node.bytes(), known_version };
        let reply = self.channel.call_within(deadline, raylet::REQUEST_RESOURCE_REPORT, &request).await?;
        Ok(if raylets.receive(self.node, reply.report)? { Outcome::Changed } else { Outcome::Unchanged })
    }

    /// In push mode the node's turn in the schedule is a look at when it last pushed. The node is called only to
    /// tell it the mode, or when it has fallen silent, since how that call fails tells a crash from a hang.
    async fn listen(&self, raylets: &Raylets, reporting: Reporting, deadline: Duration) -> Result<Outcome, Status> {
        let ago = raylets.core.reports.get(&self.node).map_or(Duration::MAX, |latest| Time::now() - latest.confirmed);
        let was_told = self.told.load(Relaxed) == reporting.generation;
        if was_told && ago <= 2 * raylets.policy.idle_period {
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
        let Some(raylets) = self.raylets.upgrade() else { return std::future::ready(Outcome::NotSent).boxed() };
        match raylets.reporting() {
            push if push.mode() == ReportingMode::Push => {
                async move { self.listen(&raylets, push, deadline).await.unwrap_or_else(Outcome::from) }.boxed()
            }
            _ => async move { self.pull(&raylets, deadline).await.unwrap_or_else(Outcome::from) }.boxed(),
        }
    }

    fn on_death(&self, death: Death) {
        tracing::warn!(node = ?self.node, cause = ?death.message, "node is dead");
        if let Some(raylets) = self.raylets.upgrade() {
            raylets.owner.apply(|runs, turn| runs.bury(self.node, death, turn));
        }
    }
}
