//! The loop that keeps the history within its [`Retention`](crate::runs::Retention).

use std::sync::Weak;
use std::time::Duration;

use muster_common::Time;

use super::Dispatcher;
use crate::blocking::run_blocking;

const PERIOD: Duration = Duration::from_secs(1);

pub async fn keep_forgetting(dispatcher: Weak<Dispatcher>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(dispatcher) = dispatcher.upgrade() else { return };
        // A round must see that the one before it has been stored.
        while dispatcher.core.journal.flush().await.is_ok() {
            let (catalog, retention) = (dispatcher.catalog(), dispatcher.retention);
            if !catalog.may_have_expired(retention) {
                break;
            }
            match run_blocking(move || catalog.expired(retention, Time::now())).await.flatten() {
                Ok(Some(expired)) => dispatcher.machine.on_event(|runs, turn| runs.forget(expired, turn)),
                Ok(None) => break,
                Err(status) => {
                    tracing::debug!(cause = status.message(), "old runs stay for now");
                    break;
                }
            }
        }
    }
}
