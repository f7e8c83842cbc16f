//! Moving a group to the newest format. The leader does it, through the log, once every member can read that format.
//!
//! Until then any member can be put back to the older release. One that is put back in the very moment of the move is
//! refused votes by the others, and so never leads on a format that it does not know.

use std::sync::Arc;
use std::time::Duration;

use muster_common::time::backoff;
use tokio::time::sleep;

use super::member::Member;
use crate::store::{Format, Upgrade};

const PERIOD: Duration = Duration::from_secs(1);
/// Each attempt at a backup may read the whole store.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

impl Member {
    /// For the leader.
    pub async fn upgrade_once_all_can(self: Arc<Self>, upgrade: Upgrade) {
        for failures in 0.. {
            self.until_all_read_newest_format().await;
            match upgrade.back_up().await {
                Ok(()) if self.why_not_newest_format().await.is_none() => return upgrade.move_to_newest().await,
                Ok(()) => {}
                Err(error) => tracing::error!("the group keeps its format, and will try again: {error:#}"),
            }
            sleep(backoff(PERIOD, failures, LONGEST_PAUSE)).await;
        }
    }

    async fn until_all_read_newest_format(&self) {
        let mut logged = None;
        while let Some(reason) = self.why_not_newest_format().await {
            if logged.as_ref() != Some(&reason) {
                tracing::info!("the group does not move to format {} yet: {reason}", Format::NEWEST);
            }
            logged = Some(reason);
            sleep(PERIOD).await;
        }
    }

    async fn why_not_newest_format(&self) -> Option<String> {
        self.introduce_members().await.0.into_iter().find_map(|(address, answer)| match answer {
            Ok(other) if Format::newest_of_peer(other.newest_format) >= Format::NEWEST.number() => None,
            Ok(other) => Some(format!("{address} runs {}", other.version)),
            Err(_) => Some(format!("{address} does not answer")),
        })
    }
}
