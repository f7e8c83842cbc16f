//! The inputs of finished arrays that clients are reading. A client asks for one page after another, and to read a
//! large input from the store for each would cost the square of its size.

use std::sync::Arc;
use std::time::Duration;

use muster_common::{RunId, Time};
use parking_lot::Mutex;

use crate::runs::run::Input;

const MOST: usize = 4;
const KEPT_FOR: Duration = Duration::from_secs(10);

/// The least recently used first, each with that time.
#[derive(Default)]
pub struct RecentInputs(Mutex<Vec<(RunId, Arc<Input>, Time)>>);

impl RecentInputs {
    pub(super) fn get_or_read<E>(&self, run: RunId, read: impl FnOnce() -> Result<Input, E>) -> Result<Arc<Input>, E> {
        let known = self.0.lock().iter().find(|(id, ..)| *id == run).map(|(_, input, _)| input.clone());
        let input = known.map_or_else(|| read().map(Arc::new), Ok)?;
        let mut recent = self.0.lock();
        recent.retain(|(id, ..)| *id != run);
        if recent.len() == MOST {
            recent.remove(0);
        }
        recent.push((run, input.clone(), Time::now()));
        Ok(input)
    }

    pub fn drop_unused(&self) {
        self.0.lock().retain(|(.., used_at)| Time::now() < *used_at + KEPT_FOR);
    }
}
