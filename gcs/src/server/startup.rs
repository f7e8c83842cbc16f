//! How every GCS starts, whether an operator or Ray started it: it gets the store, restores its state, and serves.
//!
//! Where getting the store could depose another GCS, the restoring is first rehearsed on a copy. A GCS that cannot start
//! then harms none that serves.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use muster_common::rpc::{Authenticator, Dialer, Listener, Routes};
use muster_common::tls::Authority;
use muster_common::{Address, Time};

use super::access::hold_if_restored;
use super::public::AUTHORITY;
use super::{Departure, Front, Gcs, NodeProvider, api, console, isolation, metrics};
use crate::runs::dispatch::Dispatcher;
use crate::store::group::{Member, Preference};
use crate::store::{Contents, Election, Journal, Leader, Location, Standby, TOKENS, Upgrade};
use crate::{Core, Settings};

pub struct Plan<'a> {
    pub settings: &'a Settings,
    pub store: &'a Location,
    /// Where others reach this GCS, unless `--members` says.
    pub address: Address,
    pub takeover: Takeover,
    pub to_other_gcss: Dialer,
}

/// How this GCS gets a store that others may share.
pub enum Takeover {
    /// It deposes any that has the store.
    AtOnce,
    /// It follows until it is elected.
    ByElection(Preference),
}

/// What differs between a GCS that an operator starts and one that Ray does, once each has read the store.
pub struct Additions<Own> {
    pub to_raylets: Dialer,
    pub authority: Option<Authority>,
    pub provider: Option<Arc<dyn NodeProvider>>,
    /// Is handed back once the GCS has started.
    pub own: Own,
}

/// A GCS that does not have the store yet.
pub struct Startup<'a, Restore> {
    plan: Plan<'a>,
    restore: Restore,
    pub front: Arc<Front>,
}

/// A GCS that has the store, and is ready to lead.
pub struct Started {
    pub gcs: Arc<Gcs>,
    front: Arc<Front>,
    /// `None` if it has stood by, and so answers already.
    unopened: Option<(Listener, Arc<dyn Authenticator>)>,
}

impl<'a, Own, Restore> Startup<'a, Restore>
where
    Restore: Fn(&Arc<Core>, &mut Contents) -> anyhow::Result<Additions<Own>>,
{
    /// `restore` takes what the caller keeps in the store. It may also be called for a rehearsal, so it must reach the
    /// world only through the journal and through tasks.
    pub fn prepare(plan: Plan<'a>, restore: Restore) -> anyhow::Result<Self> {
        let election = match (&plan.takeover, &plan.settings.members, plan.store) {
            (Takeover::ByElection(preference), Some(members), Location::Embedded(directory)) => {
                let token = plan.to_other_gcss.token.clone();
                let token =
                    token.context("members prove themselves with the token, so Ray's authentication must be on")?;
                let lease = plan.settings.leader_lease;
                Some(Election::Member(Member::start(directory, members.clone(), token, *preference, lease)?))
            }
            (_, Some(_), _) => {
                bail!("--members replicates the embedded store; with Redis, just start a second GCS on it")
            }
            (Takeover::ByElection(_), None, Location::Redis(redis)) => {
                let rehearse = |copy| rehearse(plan.settings, copy, &restore);
                Some(Election::OnRedis(Standby::start(redis, plan.address.clone(), &plan.backups(), rehearse)?))
            }
            (_, None, _) => None,
        };
        Ok(Self { front: Front::new(election, plan.to_other_gcss.clone()), plan, restore })
    }

    /// `None` if this GCS will not stand by.
    pub fn election(&self) -> Option<Election> {
        self.front.succession.election.clone()
    }

    /// Returns once all that starting has written is durable. `None` if `stop` resolves while it stands by.
    pub async fn start(
        self,
        listener: Listener,
        clients: Arc<dyn Authenticator>,
        stop: impl Future,
    ) -> anyhow::Result<Option<(Started, Own)>> {
        let election = self.election();
        let Self { plan, restore, front } = self;
        let (elected, journal, mut contents, unopened) = match &election {
            Some(election) => {
                front.listen(listener, clients);
                let Some((leader, journal, contents)) = front.stand_by(election, stop).await? else { return Ok(None) };
                (Some(leader), journal, contents, None)
            }
            None => {
                let rehearse = |copy| rehearse(plan.settings, copy, &restore);
                let (journal, contents) = plan.store.open(&plan.backups(), rehearse)?;
                (None, journal, contents, Some((listener, clients)))
            }
        };
        hold_if_restored(&journal, &mut contents);
        front.tokens.take_over(contents.take(TOKENS));
        let (core, dispatcher, additions) = restore_all(plan.settings, journal, contents, &restore)?;
        core.journal.flush_at_start().await?;

        if let Some(upgrade) = Upgrade::of(&core.journal, &plan.backups(), &core.cluster_id) {
            match front.succession.member() {
                Some(member) => drop(tokio::spawn(member.clone().upgrade_once_all_can(upgrade))),
                None => upgrade.run().await,
            }
        }
        let gcs = Gcs {
            leader: elected.unwrap_or(Leader { address: plan.address, term: core.epoch }),
            core,
            dispatcher,
            token: additions.to_raylets.token,
            tokens: front.tokens.clone(),
            authority: additions.authority,
            provider: additions.provider,
            election,
            started_at: Time::now(),
            exporting: Arc::default(),
        };
        Ok(Some((Started { gcs: Arc::new(gcs), front, unopened }, additions.own)))
    }
}

impl Plan<'_> {
    /// Where an upgrade leaves the old store.
    fn backups(&self) -> PathBuf {
        match self.store {
            Location::Embedded(directory) => directory.clone(),
            Location::Memory | Location::Redis(_) => self.settings.store.directory(),
        }
    }
}

impl Started {
    /// Serves `muster.v1`, the console and whatever `route` adds, for as long as this GCS leads.
    pub async fn serve(self, route: impl FnOnce(&mut Routes), stop: impl Future) -> anyhow::Result<Departure> {
        let Self { gcs, front, unopened } = self;
        let mut routes = Routes::default();
        api::route(&mut routes, &gcs);
        if let Some(certificate) = gcs.authority.as_ref().map(|authority| authority.certificate_pem.clone()) {
            routes.http(axum::Router::new().route(AUTHORITY, axum::routing::get(async move || certificate)));
        }
        routes.http(metrics::router(&gcs)).http(console::router(&gcs)).standard_services();
        route(&mut routes);
        if let Some((listener, clients)) = unopened {
            front.listen(listener, clients);
        }
        tokio::spawn(isolation::give_way_if_isolated(gcs.core.clone(), front.succession.clone()));
        front.lead(&gcs, routes, stop).await
    }
}

/// All of a start that reads the store's contents, and so all that they can make fail.
fn restore_all<Own>(
    settings: &Settings,
    journal: Journal,
    mut contents: Contents,
    restore: impl Fn(&Arc<Core>, &mut Contents) -> anyhow::Result<Additions<Own>>,
) -> anyhow::Result<(Arc<Core>, Arc<Dispatcher>, Additions<Own>)> {
    let core = Core::new(settings, journal, &mut contents)?;
    let additions = restore(&core, &mut contents)?;
    let dispatcher = Dispatcher::start(core.clone(), settings, additions.to_raylets.clone(), &mut contents)?;
    Ok((core, dispatcher, additions))
}

/// Nothing of this reaches the world: effects wait behind writes that are never committed, and tasks are spawned on a
/// runtime that never runs.
fn rehearse<Own>(
    settings: &Settings,
    copy: Contents,
    restore: impl Fn(&Arc<Core>, &mut Contents) -> anyhow::Result<Additions<Own>>,
) -> anyhow::Result<()> {
    let idle_runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let journal = Journal::without_writer();
    let outcome = {
        let _spawn_there = idle_runtime.enter();
        restore_all(settings, journal.clone(), copy, restore).map(drop)
    };
    // What waits in the journal refers to the journal, and would keep the whole copy alive.
    drop(journal.next_batch(usize::MAX));
    idle_runtime.shutdown_background();
    outcome
}
