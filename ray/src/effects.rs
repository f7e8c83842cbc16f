//! Carrying out what the state machine has decided, once that is durable.

use std::sync::Arc;

use muster_common::id::Id;
use muster_gcs::store::kv::Key;

use crate::ids::{NodeId, SubscriberId};
use crate::probes;
use crate::server::Ray;
use crate::state::Effect;
use crate::tasks::aside;

impl Ray {
    pub(crate) fn perform(self: Arc<Self>, effect: Effect) {
        match effect {
            Effect::Publish(message) => self.publish(message),
            Effect::Call(call) => {
                let line = self.peers.line_for(&call);
                tokio::spawn(async move {
                    let answer = line.make(&call).await;
                    self.machine.on_event(|state, turn| state.on_answer(call, answer, turn));
                });
            }
            Effect::Created(actor, reply) => self.creations.answer(actor, &reply),
            Effect::GroupSettled(group, is_ready) => self.group_waits.answer(group, &is_ready),
            Effect::NodeUp(node, address, report) => {
                tracing::info!(%node, %address, "node joined");
                self.core.reports.open(node, report);
                self.peers.add_raylet(node, address.clone());
                probes::watch(&self, node, address);
            }
            Effect::NodeDown(node) => self.forget_node(node),
            Effect::WorkerDown { worker, cause } => {
                self.peers.hang_up_on_worker(&worker);
                self.forget_subscribers_of(Id(worker.0));
                // The delay lets the last events of the tasks that did finish arrive.
                let delay = self.config.fail_tasks_after_worker;
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    aside(move || self.tasks.on_worker_died(worker, &cause, delay)).await
                });
            }
            Effect::JobEnded(job) => {
                let delay = self.config.fail_tasks_after_job;
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    aside(move || self.tasks.on_job_ended(job, delay)).await
                });
            }
            Effect::DeleteKeys { namespace, key, matching } => {
                // A name that is no valid key was never stored.
                if let Ok(key) = Key::new(namespace.as_bytes(), key.as_bytes()) {
                    self.core.kv.discard(&key, matching);
                }
            }
        }
    }

    fn forget_node(&self, node: NodeId) {
        tracing::info!(%node, "node is gone");
        self.core.poller.remove(node);
        self.core.reports.close(&node);
        self.syncer.forget(node);
        self.autoscaler.forget(&node);
        self.peers.hang_up_on_node(node);
        self.forget_subscribers_of(Id(node.0));
    }

    fn forget_subscribers_of(&self, sender: SubscriberId) {
        self.control.forget_sender(sender);
        self.observability.forget_sender(sender);
    }
}
