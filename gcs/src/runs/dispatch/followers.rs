//! Clients that follow one run. Each holds only the run's latest state, so a slow one skips ahead.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::Stream;
use muster_proto::v1::Run;
use parking_lot::Mutex;
use tokio::sync::watch;

/// By run id. An entry lasts as long as one of its followers does.
#[derive(Default)]
pub struct Followers(Mutex<HashMap<String, watch::Sender<Run>>>);

struct Follower {
    followers: Arc<Followers>,
    run: watch::Receiver<Run>,
}

impl Followers {
    /// The run may have changed since it was read, so the caller must then read it again and [`Followers::tell`].
    pub fn follow(self: &Arc<Self>, run: Run) -> impl Stream<Item = Run> + use<> {
        let mut run = self.0.lock().entry(run.id.clone()).or_insert_with(|| watch::Sender::new(run)).subscribe();
        run.mark_changed();
        futures_util::stream::unfold(Some(Follower { followers: self.clone(), run }), |follower| async {
            let mut follower = follower?;
            follower.run.changed().await.ok()?;
            let run = follower.run.borrow_and_update().clone();
            let rest = (!run.state().is_final()).then_some(follower);
            Some((run, rest))
        })
    }

    pub fn has_any_of(&self, id: &str) -> bool {
        self.0.lock().contains_key(id)
    }

    pub fn tell(&self, run: &Run) {
        if let Some(latest) = self.0.lock().get(&run.id)
            && run.version > latest.borrow().version
        {
            latest.send_replace(run.clone());
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let mut runs = self.followers.0.lock();
        // Unsubscribes under the lock, so that of two followers that leave together one finds itself the last.
        let id = std::mem::replace(&mut self.run, watch::channel(Run::default()).1).borrow().id.clone();
        if runs.get(&id).is_some_and(watch::Sender::is_closed) {
            runs.remove(&id);
        }
    }
}
