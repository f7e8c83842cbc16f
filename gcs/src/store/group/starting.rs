//! Starting a member, and the thread on which it runs.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use muster_common::rpc::Dialer;
use muster_common::{Addresses, Token, text};
use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::sync::watch;

use super::lease::Lease;
use super::member::{Member, Preference, Raft, open_directory};
use super::network::Network;
use super::timing::raft_config;

impl Member {
    /// The others can find it only once [`super::route`] is being served.
    pub fn start(
        directory: &Path,
        listed: Addresses,
        token: Token,
        preference: Preference,
        lease: Duration,
    ) -> anyhow::Result<Arc<Self>> {
        let (store, log) = open_directory(directory)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let member = Arc::new(Self {
            directory: directory.to_owned(),
            listed,
            preference,
            lease: Lease::new(lease),
            process: fastrand::u64(..),
            dialer: Dialer::between_members(token),
            channels: Mutex::default(),
            heard: Mutex::default(),
            is_disk_full: AtomicBool::new(false),
            log,
            store,
            runtime: runtime.handle().clone(),
            identity: OnceLock::new(),
            raft: OnceLock::new(),
            has_started: watch::Sender::new(false),
            other_leader: watch::Sender::new(None),
            leader_changes: AtomicU64::new(0),
            successor: Mutex::default(),
            sending_snapshot: Arc::default(),
            failure: watch::Sender::new(None),
        });
        let this = member.clone();
        std::thread::Builder::new().name("raft".into()).spawn(move || {
            runtime.block_on(async {
                let error = this.run().await;
                this.failure.send_replace(Some(format!("{error:#}")));
                // Timers must go on firing for the journal, until the process ends.
                std::future::pending::<()>().await;
            });
        })?;
        Ok(member)
    }

    /// Raft keeps a promise from before a restart only for the length that it is now given.
    async fn adopt_lease(&self) -> std::io::Result<()> {
        let former = self.log.lease();
        if former > self.lease.length {
            tracing::info!("waiting out this member's former leader lease of {}", text::span(former));
            tokio::time::sleep(former).await;
        }
        if former != self.lease.length {
            self.log.save_lease(self.lease.length).await?;
        }
        Ok(())
    }

    async fn run(self: &Arc<Self>) -> anyhow::Error {
        let start = async {
            let id = self.form().await?;
            self.adopt_lease().await?;
            let config = raft_config(self.lease.length)?.into();
            anyhow::Ok(Raft::new(id, config, Network(self.clone()), self.log.clone(), self.store.clone()).await?)
        };
        let raft = match start.await {
            Ok(raft) => self.raft.get_or_init(|| raft),
            Err(error) => return error,
        };
        self.has_started.send_replace(true);
        tokio::select! {
            error = self.keep_diagnosing() => error,
            error = self.keep_up(raft) => error.context("this member's store has failed"),
        }
    }
}
