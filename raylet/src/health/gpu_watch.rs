//! Keeping the ledger up to date with the node's GPUs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use muster_common::text;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::nvml::{self, Look};
use crate::detect::Device;
use crate::ledger::Reading;
use crate::node::Node;

const PERIOD: Duration = Duration::from_secs(1);
/// How long the result of a command that failed waits for a look at its devices.
const VERDICT_DEADLINE: Duration = Duration::from_secs(2);
const DRIVER_PATIENCE: Duration = Duration::from_secs(20);
const MAX_REQUESTS: usize = 64;

/// It does nothing on a node whose GPUs NVML does not know.
#[derive(Clone, Default)]
pub struct GpuWatch(Option<Arc<Shared>>);

struct Shared {
    requests: mpsc::SyncSender<oneshot::Sender<Look>>,
    last_look_at: Mutex<Instant>,
    are_indexes_unreliable: AtomicBool,
}

impl GpuWatch {
    pub fn start(devices: &[Device]) -> std::io::Result<Self> {
        if devices.iter().all(|device| device.card.is_none()) {
            return Ok(Self(None));
        }
        let (devices, (requests, requested)) = (devices.to_vec(), mpsc::sync_channel(MAX_REQUESTS));
        std::thread::Builder::new().name("nvml".into()).spawn(move || nvml::serve(devices, &requested))?;
        let (last_look_at, are_indexes_unreliable) = (Mutex::new(Instant::now()), AtomicBool::new(false));
        Ok(Self(Some(Arc::new(Shared { requests, last_look_at, are_indexes_unreliable }))))
    }

    /// If so, commands are given their devices by UUID.
    pub fn are_indexes_unreliable(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.are_indexes_unreliable.load(Relaxed))
    }

    pub async fn keep_looking(self, node: Arc<Node>) {
        let Some(shared) = &self.0 else { return };
        loop {
            let mut look = std::pin::pin!(shared.look(&node));
            if timeout(DRIVER_PATIENCE, &mut look).await.is_err() {
                // Running commands may be none the worse for it, so they are left alone.
                let fault = format!("its GPUs' driver has not answered for {}", text::span(DRIVER_PATIENCE));
                tracing::error!("this node takes no work, since {fault}");
                node.record(|ledger| ledger.set_driver_fault(Some(fault)));
                look.await;
                node.record(|ledger| ledger.set_driver_fault(None));
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// For a command that has failed, perhaps because its device did a moment ago.
    pub async fn look_now(&self, node: &Arc<Node>) {
        if let Some(shared) = &self.0 {
            let _ = timeout(VERDICT_DEADLINE, shared.look(node)).await;
        }
    }
}

impl Shared {
    async fn look(&self, node: &Arc<Node>) {
        let (answer, answered) = oneshot::channel();
        let _ = self.requests.try_send(answer);
        let Ok(Look { readings, are_indexes_unreliable }) = answered.await else { return };
        self.are_indexes_unreliable.store(are_indexes_unreliable, Relaxed);
        let since = std::mem::replace(&mut *self.last_look_at.lock(), Instant::now()).elapsed();
        let were_faulty = node.ledger().faulty_gpus();
        let mut has_news = false;
        for (index, Reading { fault, .. }) in (0..).zip(&readings) {
            match (were_faulty.contains(&index), fault.is_empty()) {
                (false, false) => tracing::error!("GPU {index} takes no work: {fault}"),
                (true, true) => tracing::info!("GPU {index} is sound again"),
                _ => continue,
            }
            has_news = true;
        }
        node.change(|ledger| ledger.on_gpus_read(readings, since));
        if has_news {
            node.notify_gcs();
        }
    }
}
