//! Where long reads of snapshots run.

use tokio::sync::Semaphore;
use tonic::Status;

/// More than one, so that a quick read need not wait for a long one, and few, so that readers leave cores to turns.
static READERS: Semaphore = Semaphore::const_new(3);

/// For a read whose cost grows with the cluster. On a serving thread it would hold up other calls.
pub async fn run_blocking<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    let permit = READERS.acquire().await.expect("it is never closed");
    let reading = tokio::task::spawn_blocking(move || {
        let _held_even_if_the_caller_goes = permit;
        read()
    });
    reading.await.map_err(|_| Status::unavailable("the GCS is stopping"))
}
