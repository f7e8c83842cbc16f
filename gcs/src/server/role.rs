//! Whether this GCS leads, follows or waits, and the calls that are held until that changes.

use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::{self, Channel, Routes};
use tokio::sync::{Notify, Semaphore, watch};
use tonic::Status;

use crate::store::group::Member;
use crate::store::{Election, Journal, Leader};

const MAX_HELD_CALLS: usize = 16_384;
/// A new leader may have much to load.
const PROMOTION_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum GcsRole {
    Waiting,
    /// The other GCS has said that it serves.
    Following(Leader, Channel),
    /// It has won, and is starting its state machines.
    Promoted,
    Leading(Leader, Arc<Routes>, Journal),
}

impl GcsRole {
    pub fn leader(&self) -> Option<&Leader> {
        match self {
            Self::Following(leader, _) | Self::Leading(leader, ..) => Some(leader),
            Self::Waiting | Self::Promoted => None,
        }
    }
}

/// This GCS's part in the passing of the lead.
pub struct Succession {
    /// `None` for a GCS that has its store to itself.
    pub election: Option<Election>,
    pub role: watch::Sender<GcsRole>,
    pub step_down: Notify,
    held: Semaphore,
}

impl Succession {
    pub fn new(election: Option<Election>) -> Self {
        let (role, held) = (watch::Sender::new(GcsRole::Waiting), Semaphore::new(MAX_HELD_CALLS));
        Self { election, role, step_down: Notify::new(), held }
    }

    pub fn member(&self) -> Option<&Arc<Member>> {
        self.election.as_ref()?.member()
    }

    pub async fn await_role(
        &self,
        patience: Duration,
        is_wanted: impl Fn(&GcsRole) -> bool,
    ) -> Result<GcsRole, Status> {
        let _held = self.held.try_acquire().map_err(|_| rpc::unavailable("too many calls wait for a leader"))?;
        let mut roles = self.role.subscribe();
        let mut wait = async |patience| {
            let role = tokio::time::timeout(patience, roles.wait_for(&is_wanted)).await;
            role.ok()?.ok().map(|role| role.clone())
        };
        let mut role = wait(patience).await;
        if role.is_none() && matches!(*self.role.borrow(), GcsRole::Promoted) {
            role = wait(PROMOTION_PATIENCE).await;
        }
        role.ok_or_else(|| rpc::unavailable("no GCS leads the cluster now; `muster members` shows which are in touch"))
    }
}
