//! Connections to nodes that are kept for a moment, since a client that reads one task's output soon reads the next.

use std::sync::Arc;
use std::time::Duration;

use muster_common::NodeId;
use muster_common::rpc::Channel;
use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_IDLE: usize = 64;
const KEPT_FOR: Duration = Duration::from_secs(2);

struct Idle {
    node: NodeId,
    channel: Channel,
    until: Instant,
}

/// The longest idle first.
#[derive(Default)]
pub struct Pool(Arc<Mutex<Vec<Idle>>>);

impl Pool {
    pub fn take(&self, node: NodeId) -> Option<Channel> {
        let mut idle = self.0.lock();
        let newest = idle.iter().rposition(|idle| idle.node == node)?;
        Some(idle.remove(newest).channel)
    }

    pub fn give_back(&self, node: NodeId, channel: Channel) {
        let until = Instant::now() + KEPT_FOR;
        let mut idle = self.0.lock();
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push(Idle { node, channel, until });
        let idle = self.0.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            idle.lock().retain(|idle| idle.until > until);
        });
    }
}
