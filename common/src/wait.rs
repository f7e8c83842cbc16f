//! Waiting for a condition on state that is kept under a lock.

use tokio::sync::Notify;

/// Whoever changes the state must then call `changed.notify_waiters()`.
pub async fn until(changed: &Notify, condition: impl Fn() -> bool) {
    loop {
        // Made before the look, so that a change between the two is not missed.
        let change = changed.notified();
        if condition() {
            return;
        }
        change.await;
    }
}
