//! Where long reads of snapshots run.

use tokio::sync::Semaphore;
use tonic::Status;

/// More than one, so that a quick read need not wait for a long one, and few, so that readers leave cores to turns.
static READERS: Semaphore = Semaphore::const_new(3);

/// Apart from the readers, so that a client never waits behind listings for one row.
static LOOK_UPS: Semaphore = Semaphore::const_new(4);

/// For a read whose cost grows with the cluster. On a serving thread it would hold up other calls.
pub async fn run_blocking<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    run_under(&READERS, read).await
}

/// For a short read that may wait for the disk.
pub async fn look_up<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    run_under(&LOOK_UPS, read).await
}

async fn run_under<T: Send + 'static>(
    limit: &'static Semaphore,
    read: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    let permit = limit.acquire().await.expect("it is never closed");
    let reading = tokio::task::spawn_blocking(move || {
        let _held_even_if_the_caller_goes = permit;
        read()
    });
    reading.await.map_err(|_| Status::unavailable("the GCS is stopping"))
}
