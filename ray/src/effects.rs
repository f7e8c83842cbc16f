//! Carrying out what the state machine has decided, once that is durable.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use muster_common::id::Id;
use muster_gcs::store::kv::Key;

use crate::ids::{NodeId, SubscriberId};
use crate::peers::CallHandle;
use crate::probes;
use crate::server::Ray;
use crate::state::{Answer, Call, Effect, Rpc};
use crate::syncer::shape_to_place;

impl Ray {
    pub(crate) fn perform(self: Arc<Self>, effect: Effect) {
        match effect {
            Effect::Publish(message) => self.publishers.publish(message),
            Effect::Record(record) => self.recorder.add(record),
            Effect::Call(call) => self.start_call(call),
            Effect::Created(actor, reply) => self.creations.answer(actor, &reply),
            Effect::GroupSettled { group, is_ready } => self.group_waits.answer(group, &is_ready),
            Effect::NodeUp(node, address, report) => {
                self.peers.add_raylet(node, address.clone());
                self.core.connect_node(node, report, probes::of(&self, node, address));
                self.node_waits.answer(node, &());
            }
            Effect::NodeDown(node) => self.forget_node(node),
            Effect::WorkerDown { worker, cause } => {
                self.peers.hang_up_on_worker(&worker);
                self.forget_subscribers_of(Id(worker.0));
                self.tasks.on_worker_died(worker, cause);
            }
            Effect::HostsDrivers(node, hosts) => self.syncer.change(|relay, _| relay.set_hosts_drivers(node, hosts)),
            Effect::JobEnded(job) => self.tasks.on_job_ended(job),
            Effect::DeleteKeys { namespace, key, matching } => {
                // A name that is no valid key was never stored.
                if let Ok(key) = Key::new(namespace.as_bytes(), key.as_bytes()) {
                    self.core.kv.discard(&key, matching);
                }
            }
        }
    }

    fn start_call(self: Arc<Self>, mut call: Call) {
        if let Rpc::Lease(_, _, request) = &call.rpc
            && let Some(shape) = shape_to_place(request)
        {
            self.syncer.change(|relay, now| relay.on_asked(&call.node, shape, now));
        }
        let handle = self.peers.handle_for(&call);
        self.runtime.clone().spawn(async move {
            let answer = match call.overdue_after() {
                None => handle.make(&call).await,
                // Boxed, so that the calls which stay open for an actor's whole life do not carry a timer.
                Some(timeout) => Box::pin(self.make_timed(handle, &mut call, timeout)).await,
            };
            if matches!(&answer, Some(Answer::Lease(reply)) if reply.rejected) {
                self.refusals.fetch_add(1, Relaxed);
                self.syncer.change(|relay, _| relay.refresh(&call.node));
            }
            self.machine.on_event(|state, turn| state.on_answer(call, answer, turn));
        });
    }

    /// Tells the machine if the call is overdue, and goes on waiting for it.
    async fn make_timed(&self, handle: CallHandle, call: &mut Call, timeout: Duration) -> Option<Answer> {
        let answer = {
            let mut answer = pin!(handle.make(call));
            if let Ok(answer) = tokio::time::timeout(call.delay + timeout, &mut answer).await {
                return answer;
            }
            self.machine.on_event(|state, turn| state.on_overdue(call, turn));
            answer.await
        };
        call.is_overdue = true;
        answer
    }

    fn forget_node(&self, node: NodeId) {
        self.core.disconnect_node(node);
        self.syncer.change(|relay, _| relay.forget(node));
        self.autoscaler.forget(&node);
        self.peers.hang_up_on_node(node);
        self.forget_subscribers_of(Id(node.0));
    }

    fn forget_subscribers_of(&self, sender: SubscriberId) {
        self.publishers.all().iter().for_each(|publisher| publisher.forget_sender(sender));
    }
}
