//! The loop that keeps the history within its [`Retention`].

use std::sync::{Arc, Weak};
use std::time::Duration;

use muster_common::Time;

use crate::blocking::run_blocking;
use crate::machine::Driver;
use crate::runs::catalog::{Catalog, RecentInputs, Retention};
use crate::runs::machine::Runs;
use crate::store::Journal;

const PERIOD: Duration = Duration::from_secs(1);
const USAGE_PERIOD: Duration = Duration::from_hours(1);

pub async fn keep_forgetting(
    machine: Weak<Driver<Runs>>,
    journal: Journal,
    retention: Retention,
    inputs: Arc<RecentInputs>,
) {
    let mut usage_due_at = Time::now();
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(machine) = machine.upgrade() else { return };
        inputs.drop_unused();
        if usage_due_at <= Time::now() {
            usage_due_at = Time::now() + USAGE_PERIOD;
            let catalog = Catalog::new(machine.stored(), &journal);
            if let Ok(Ok(Some(expired))) = run_blocking(move || catalog.expired_usage(Time::now())).await {
                machine.on_event(|runs, turn| runs.forget(expired, turn));
            }
        }
        // A round must see that the one before it has been stored.
        while journal.flush().await.is_ok() {
            let catalog = Catalog::new(machine.stored(), &journal);
            if !catalog.may_have_expired(retention) {
                break;
            }
            match run_blocking(move || catalog.expired(retention, Time::now())).await.flatten() {
                Ok(Some(expired)) => machine.on_event(|runs, turn| runs.forget(expired, turn)),
                Ok(None) => break,
                Err(status) => {
                    tracing::debug!(cause = status.message(), "old runs stay for now");
                    break;
                }
            }
        }
    }
}
