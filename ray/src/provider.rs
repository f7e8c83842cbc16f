//! What `muster` can see of Ray's side, and do to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::Time;
use muster_common::metrics::Scrape;
use muster_gcs::budget::Budget;
use muster_gcs::{NodeProvider, Scope};
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};
use muster_proto::ray::{ShutdownRayletRequest, node_manager_service};
use muster_proto::v1::{Death, Explanation, RayStatus, RayWork};
use tonic::Status;

use crate::drain::drain;
use crate::error::Error;
use crate::ids::NodeId;
use crate::server::Ray;
use crate::state::{Drainer, Explainer};

const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(2);

impl NodeProvider for Ray {
    /// As a preemption, which is the one kind of drain that a busy raylet accepts.
    fn drain(self: Arc<Self>, node: NodeId, deadline: Time) -> BoxFuture<'static, Result<(), Status>> {
        let request = DrainNodeRequest {
            node_id: node.bytes(),
            reason: DrainNodeReason::Preemption.into(),
            reason_message: "drained by an operator".into(),
            deadline_timestamp_ms: deadline.deadline_ms() as i64,
        };
        let outcome = drain(self, request, Drainer::Operator).map(|verdict| match verdict {
            Ok(verdict) if verdict.is_accepted => Ok(()),
            Ok(verdict) => {
                Err(Status::failed_precondition(format!("Ray refused the drain: {}", verdict.rejection_reason_message)))
            }
            Err(Error::Permanent(_, message)) => Err(Status::failed_precondition(message)),
            Err(Error::Retryable(status)) => {
                Err(Status::aborted(format!("the drain did not go through: {}", status.message())))
            }
        });
        outcome.boxed()
    }

    fn remove(self: Arc<Self>, node: NodeId, death: Death) -> BoxFuture<'static, Result<(), Status>> {
        async move {
            self.core.journal.admit(0).await?;
            if let Some(raylet) = self.peers.raylet(&node) {
                let request = ShutdownRayletRequest { graceful: true };
                // A raylet that misses this aborts when it hears of its own death.
                let _ = raylet.call_within(SHUTDOWN_DEADLINE, node_manager_service::SHUTDOWN_RAYLET, &request).await;
            }
            self.machine.request(|state, turn| state.remove_node(node, death, turn)).await
        }
        .boxed()
    }

    fn explain(&self, reference: &str) -> Vec<Explanation> {
        self.with_explainer(|explainer| explainer.explain(reference))
    }

    fn explain_waiting(&self, limit: usize) -> Vec<Explanation> {
        self.with_explainer(|explainer| explainer.waiting(limit))
    }

    fn status(&self) -> RayStatus {
        self.count_work()
    }

    fn work(&self, scope: Scope, wanted: &dyn Fn(&RayWork) -> bool, limit: usize) -> Vec<RayWork> {
        self.list_work(scope, wanted, limit)
    }

    fn budgets(&self) -> Vec<Budget> {
        let mut budgets = self.machine.stored().budgets();
        budgets.extend(self.publishers.all().iter().flat_map(|publisher| publisher.budgets()));
        budgets.extend(self.recorder.budgets());
        budgets.extend(self.tasks.budgets());
        budgets.push(self.syncer.budget());
        budgets
    }

    fn scrape(&self, scrape: &mut Scrape) {
        let RayStatus { jobs, actors, placement_groups, .. } = self.count_work();
        for (name, help, counts) in [
            ("muster_ray_jobs", "Jobs that are remembered, by state", jobs),
            ("muster_ray_actors", "Actors, by state", actors),
            ("muster_ray_placement_groups", "Placement groups, by state", placement_groups),
        ] {
            scrape.gauges(name, help, "state", counts.into_iter().map(|(state, count)| (state, count as f64)));
        }
        let depths = [("listings", self.listings.depth() as f64), ("task_events", self.tasks.queue_depth() as f64)];
        scrape.gauges("muster_ray_queued_calls", "Long calls that wait or run", "queue", depths.into_iter());
        scrape.counter(
            "muster_ray_refused_leases",
            "Leases for actors that full nodes refused",
            self.refusals.load(Relaxed),
        );
        let dropped = || self.publishers.all().iter().map(|publisher| publisher.dropped());
        scrape.counter(
            "muster_ray_control_messages_dropped",
            "Dropped from full mailboxes",
            dropped().map(|it| it.states).sum(),
        );
        scrape.counter(
            "muster_ray_log_messages_dropped",
            "Dropped from full mailboxes",
            dropped().map(|it| it.logs).sum(),
        );
    }
}

impl Ray {
    fn with_explainer<T>(&self, read: impl FnOnce(&Explainer) -> T) -> T {
        let (stored, node_list) = (self.machine.stored(), self.core.host.nodes());
        read(&Explainer {
            stored: &stored,
            seen: &self.observations(),
            node_list: &node_list,
            demand: &|| self.autoscaler.demand(),
        })
    }
}
