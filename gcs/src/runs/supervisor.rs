//! What sees a run through its leases, from the queue to its end. There is one for each kind of run.

use muster_common::{RunId, Time, text};
use muster_proto::v1::{Avoided, Cause, HeldLease, Lack, Launch};
use tonic::Status;

use super::effect::Turn;
use super::leases::{Lease, LeaseRef, Leases, News};
use super::lifecycle::Lifecycle;
use super::run::{Ending, Place, Reason, Run};
use super::scheduler::Scheduler;

/// A directory that this many nodes lack is taken to be on none of them.
const FEW_NODES: usize = 4;
const MAX_AVOIDED: usize = 256;

/// Every run that it is given is unfinished, and of its own kind.
pub trait Supervisor {
    /// The run may look for a place.
    fn on_ready(&mut self, id: RunId, step: &mut Step);

    /// The run gives up its place in the queue and its tentative leases, until it is ready again.
    fn leave_queue(&mut self, id: RunId, step: &mut Step);

    /// The scheduler has taken the run out of the queue, and it has a tentative lease at each of `places`.
    fn on_placed(&mut self, id: RunId, places: Vec<Place>, step: &mut Step);

    fn on_lease(&mut self, lease: LeaseRef, news: News, step: &mut Step);

    /// The run ends once it has no lease left, unless it is retried.
    fn stop(&mut self, id: RunId, ending: Ending, step: &mut Step);

    /// What is running is warned and stopped, and then waits again without using a retry.
    fn interrupt(&mut self, id: RunId, cause: Cause, message: String, step: &mut Step);

    /// Changes nothing for a task that has ended.
    fn cancel_task(&mut self, id: RunId, index: u32, step: &mut Step) -> Result<(), Status>;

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
    /// `copies` is how many places it could use.
    pub fn enqueue(&mut self, id: RunId, waiting_since: Time, copies: u32) {
        let shape = self.scheduler.enqueue(self.runs.unfinished(&id), waiting_since, copies, self.leases);
        self.runs.share_shape(&id, shape);
    }

    /// Also ends its reservation.
    pub fn dequeue(&mut self, id: RunId) {
        self.scheduler.dequeue(self.runs.unfinished(&id), self.leases);
    }

    /// For a run that is not in the queue, and whose lease has ended for a [`Lack`]. It is kept off that node. Returns
    /// its ending if it is time to give up, which comes later for one that `works_elsewhere`.
    #[must_use]
    pub fn pass_over(&mut self, id: RunId, node_name: &str, held: &HeldLease, works_elsewhere: bool) -> Option<Ending> {
        let mut avoided = self.runs.unfinished(&id).avoided.to_vec();
        let cause = text::clipped(&held.message, 256);
        if !avoided.iter().any(|it| it.node_name == node_name && !it.is_black_hole) {
            avoided.push(Avoided { node_name: node_name.into(), cause: cause.into(), ..Avoided::default() });
            self.runs.set_avoided(id, avoided, self.turn);
        }
        let run = self.runs.unfinished(&id);
        let lacking = run.avoided.iter().filter(|it| !it.is_black_hole).count();
        let most = if held.lacks() == Lack::Directory && !works_elsewhere { FEW_NODES } else { MAX_AVOIDED };
        let others = if lacking > 1 { format!(", nor {}", text::count(lacking - 1, "other")) } else { String::new() };
        (lacking >= most || !self.scheduler.could_ever_fit(&run.shape))
            .then(|| Ending::new(Reason::CannotStart, format!("node {node_name} could not start it{others}: {cause}")))
    }
}
