//! Finding which of a cluster's GCSs leads, and noticing when another does.
//!
//! A leader whose machine has vanished resets no connection, and a slow one looks the same. So a client does not guess
//! from silence: it keeps a call open to the others, one of which answers once it has taken over.

use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use futures_util::stream::{self, select_all as merge};
use futures_util::{FutureExt, StreamExt};
use muster_proto::v1::{AwaitLeaderRequest, Leadership, failover};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::dial::Connection;
use super::{Channel, is_explained, was_refused};

/// How long a GCS holds a call while it knows of no leader.
pub const ELECTION_PATIENCE: Duration = Duration::from_secs(5);
/// How long it holds one that waits for the next leader.
pub const SUCCESSION_PATIENCE: Duration = Duration::from_secs(30);
const MARGIN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);

/// The first of `members` that can serve. Fails once each of them has, with the cause that says most.
pub async fn find(members: &[Channel]) -> Result<(&Channel, Leadership), Status> {
    let mut answers = merge(members.iter().enumerate().map(|(index, member)| {
        let attempts = stream::unfold(Duration::ZERO, move |pause| async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            Some(((index, member.call(failover::AWAIT_LEADER, &AwaitLeaderRequest::default()).await), RETRY))
        });
        attempts.boxed()
    }));
    let mut failures = vec![None; members.len()];
    let deadline = Instant::now() + ELECTION_PATIENCE + MARGIN;
    while failures.iter().any(Option::is_none)
        && let Ok(Some((index, answer))) = timeout_at(deadline, answers.next()).await
    {
        match answer {
            Ok(leadership) => return Ok((&members[index], leadership)),
            Err(status) => failures[index] = Some(status),
        }
    }
    let failures = failures.into_iter().map(|failure| failure.unwrap_or_else(|| Status::unavailable("no answer")));
    let detail = |status: &Status| (is_explained(status), status.code() != Code::Unavailable, !was_refused(status));
    Err(failures.max_by_key(detail).expect("there is at least one member"))
}

/// The first of `members` that can serve under another term than this.
pub async fn successor(members: &[Channel], other_than_term: u64) -> (&Channel, Leadership) {
    let request = &AwaitLeaderRequest { other_than_term };
    let answers = members.iter().map(|member| {
        let answer = async move {
            for failures in 0.. {
                match member.call_within(SUCCESSION_PATIENCE + MARGIN, failover::AWAIT_LEADER, request).await {
                    Ok(leadership) => return (member, leadership),
                    Err(status) if is_explained(&status) => sleep(RETRY).await,
                    Err(_) => sleep(crate::time::backoff(RETRY, failures, MARGIN)).await,
                }
            }
            std::future::pending().await
        };
        answer.boxed()
    });
    select_all(answers).await.0
}

/// A connection to the leader, which breaks once there is another.
pub(super) fn dial(members: Vec<Channel>) -> BoxFuture<'static, Result<Connection, Status>> {
    let dial = async move {
        let (leader, Leadership { term, .. }) = find(&members).await?;
        let (connection, sender) = leader.connect().await?;
        let address = connection.address.clone();
        let supervise = async move {
            // Most commands have ended by then.
            sleep(RETRY).await;
            successor(&members, term).await;
            connection.task.abort();
        };
        Ok(Connection { sender, address, task: AbortOnDropHandle::new(tokio::spawn(supervise)) })
    };
    dial.boxed()
}
