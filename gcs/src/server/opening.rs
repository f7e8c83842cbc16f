//! Opening the store, without harm to a GCS that is serving from it.

use std::sync::Arc;

use anyhow::{Context, bail};
use muster_common::rpc::Dialer;
use muster_common::{Address, Token};

use crate::runs::dispatch::Dispatcher;
use crate::store::group::{Group, Preference};
use crate::store::{Contents, Election, Journal, Location, Standby};
use crate::{Core, Settings};

impl Core {
    /// Takes the store over. Also returns what it holds, for the state machines to take their tables from.
    ///
    /// Where that would depose another GCS, the start is first rehearsed on a copy. `rest_of_start` must then do
    /// what the caller is about to do with the contents, beyond starting a [`crate::Gcs`].
    pub fn open(
        settings: &Settings,
        store: &Location,
        rest_of_start: impl FnOnce(Arc<Self>, &mut Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Arc<Self>, Contents)> {
        let (journal, mut contents) = store.open(|copy| rehearse(settings, copy, rest_of_start))?;
        Ok((Self::new(settings, journal, &mut contents)?, contents))
    }

    /// How this GCS comes to lead, if it shares `store` with others. `address` is where a standby would reach it.
    /// `rest_of_start` is as for [`Core::open`].
    pub fn election(
        settings: &Settings,
        store: &Location,
        address: &Address,
        (token, preference): (Option<&Token>, Preference),
        rest_of_start: impl FnOnce(Arc<Self>, &mut Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<Arc<dyn Election>>> {
        Ok(match (&settings.members, store) {
            (Some(members), Location::Embedded(directory)) => {
                let token =
                    token.context("members prove themselves with the token, so Ray's authentication must be on")?;
                Some(Arc::new(Group::start(directory, members.clone(), token.clone(), preference)?))
            }
            (Some(_), _) => bail!("--members replicates the embedded store; with Redis, just start a second GCS on it"),
            (None, Location::Redis(redis)) => {
                Some(Standby::start(redis, address.clone(), |copy| rehearse(settings, copy, rest_of_start))?)
            }
            (None, _) => None,
        })
    }
}

/// Nothing of this reaches the world: effects wait behind writes that are never committed, and tasks are spawned on a
/// runtime that never runs.
fn rehearse(
    settings: &Settings,
    mut contents: Contents,
    rest_of_start: impl FnOnce(Arc<Core>, &mut Contents) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let idle_runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let journal = Journal::without_writer();
    let start = || {
        let _spawn_there = idle_runtime.enter();
        let core = Core::new(settings, journal.clone(), &mut contents)?;
        rest_of_start(core.clone(), &mut contents)?;
        Dispatcher::start(core, settings, Dialer::default(), &mut contents).map(drop)
    };
    let outcome = start();
    // What waits in the journal refers to the journal, and would keep the whole copy alive.
    drop(journal.next_batch(usize::MAX));
    idle_runtime.shutdown_background();
    outcome
}
