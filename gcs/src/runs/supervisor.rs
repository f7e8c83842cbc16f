//! What sees a run through its leases, from the queue to its end. There is one for each kind of run.

use muster_common::{RunId, Time};
use muster_proto::v1::Launch;

use super::effect::Turn;
use super::leases::{Lease, LeaseRef, Leases, News};
use super::lifecycle::Lifecycle;
use super::run::{Ending, Place, Run};
use super::scheduler::Scheduler;

/// Every run that it is given is unfinished, and of its own kind.
pub trait Supervisor {
    /// The run may look for a place.
    fn on_ready(&mut self, id: RunId, step: &mut Step);

    /// The scheduler has taken the run out of the queue, and it has a tentative lease at each of `places`.
    fn on_placed(&mut self, id: RunId, places: Vec<Place>, step: &mut Step);

    fn on_lease(&mut self, lease: LeaseRef, news: News, step: &mut Step);

    /// The run ends once it has no lease left, unless it is retried.
    fn stop(&mut self, id: RunId, ending: Ending, step: &mut Step);

    /// Every lease that the run should have. All but the tentative ones follow from what is stored.
    fn leases_of<'a>(&'a self, run: &'a Run) -> Vec<(&'a Place, Lease)>;

    fn is_queued(&self, run: &Run) -> bool;

    /// What a node needs in order to start one of the run's leases.
    fn launch(&self, run: &Run, lease: LeaseRef) -> Launch;
}

/// A supervisor's share of a turn: the parts that it may call.
pub struct Step<'a, 't> {
    pub runs: &'a mut Lifecycle,
    pub leases: &'a mut Leases,
    pub scheduler: &'a mut Scheduler,
    pub turn: &'a mut Turn<'t>,
}

impl Step<'_, '_> {
    pub fn enqueue(&mut self, id: RunId, waiting_since: Time) {
        let shape = self.scheduler.enqueue(self.runs.unfinished(&id), waiting_since);
        self.runs.share_shape(&id, shape);
    }

    /// Also ends its reservation.
    pub fn dequeue(&mut self, id: RunId) {
        self.scheduler.dequeue(self.runs.unfinished(&id));
    }
}
