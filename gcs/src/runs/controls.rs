//! What a client can do to a run that has not ended. A refusal changes nothing.

use std::time::Duration;

use muster_common::RunId;
use muster_proto::v1::{Cause, RunSpec, RunState, SpecChange};
use tonic::Status;

use super::run::{Ending, Reason, RunShape, Stage, change, needs_format_3};
use super::supervisor::{Step, Supervisor};
use crate::store::Format;

/// Who makes a change. They are the run's owner, or an admin.
#[derive(Clone, Default)]
pub struct Actor {
    /// It may be empty.
    pub name: String,
    pub is_admin: bool,
}

#[derive(Clone)]
pub enum Control {
    Update(Box<SpecChange>),
    Hold,
    Release,
    /// Unless this attempt is over already.
    Requeue {
        attempt: Option<u32>,
    },
    /// Final: once this is stored, the run makes no further attempt.
    Cancel,
    CancelTask(u32),
}

/// How long a dead node is waited for.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// Unless a run says otherwise.
    pub lost_after: Duration,
    /// For a run that may be retried. With less, a healthy node would pause it between two polls.
    pub least: Duration,
}

impl Patience {
    pub fn for_run(self, spec: &RunSpec) -> Duration {
        let lost_after = spec.lost_after_ms.map_or(self.lost_after, Duration::from_millis);
        if spec.retries > 0 { lost_after.max(self.least) } else { lost_after }
    }
}

/// One unfinished run, in the hands of one actor.
pub struct Controls<'a, 's, 't> {
    pub id: RunId,
    pub actor: &'a Actor,
    pub patience: Patience,
    pub supervisor: &'a mut dyn Supervisor,
    pub step: &'a mut Step<'s, 't>,
}

impl Controls<'_, '_, '_> {
    pub fn apply(&mut self, control: Control) -> Result<(), Status> {
        match control {
            Control::Update(change) => self.update(*change),
            Control::Hold => self.hold(),
            Control::Release => self.release(),
            Control::Requeue { attempt } => self.requeue(attempt),
            Control::Cancel => {
                self.step.runs.mark_cancelled(self.id, &self.actor.name);
                self.supervisor.stop(self.id, Ending::new(Reason::Cancelled, ""), self.step);
                Ok(())
            }
            Control::CancelTask(index) => {
                require_format_3(self.step.turn.format)?;
                self.supervisor.cancel_task(self.id, index, self.step)?;
                if self.step.runs.get(&self.id).is_some() {
                    self.step.runs.mark_changed_by(self.id, &self.actor.name);
                }
                Ok(())
            }
        }
    }

    /// Holds whatever of the run has yet to start, retries included, until an admin releases it.
    pub fn hold_for_good(&mut self, why: &str) {
        let run = self.step.runs.unfinished(&self.id);
        let can_be_held = run.placement.is_none() && !matches!(run.stage, Stage::Stopping(_));
        self.step.runs.mark_held_by_admin(self.id);
        self.step.runs.mark_changed_by(self.id, &self.actor.name);
        if can_be_held {
            self.supervisor.leave_queue(self.id, self.step);
            self.step.runs.hold(self.id, why.into(), self.step.turn);
        }
    }

    fn update(&mut self, change: SpecChange) -> Result<(), Status> {
        let (id, run) = (self.id, self.step.runs.unfinished(&self.id));
        self.refuse_if_stopping()?;
        let has_started = run.state() == RunState::Running;
        let spec = change::updated(&run.spec, change, has_started, self.actor.is_admin)?;
        if has_started || needs_format_3(&spec) {
            require_format_3(self.step.turn.format)?;
        }
        self.step.scheduler.limits().admit(&spec, Some(&run.spec), self.actor.is_admin)?;
        self.step.scheduler.check_has_lane_for(&RunShape::new(&spec, &[], None))?;

        let lost_after = if has_started { run.lost_after } else { self.patience.for_run(&spec) };
        self.supervisor.leave_queue(id, self.step);
        self.step.runs.mark_changed_by(id, &self.actor.name);
        self.step.runs.respecify(id, spec, lost_after, self.step.turn);
        let run = self.step.runs.unfinished(&id);
        self.step.leases.reshape(self.supervisor.leases_of(run).into_iter().map(|(place, _)| place), &run.shape);
        Ok(())
    }

    fn hold(&mut self) -> Result<(), Status> {
        let (id, run) = (self.id, self.step.runs.unfinished(&self.id));
        self.refuse_if_stopping()?;
        if run.placement.is_some() {
            return Err(Status::failed_precondition(format!("run {id:.8} has started, so it is too late to hold it")));
        }
        let why = format!("{} held it; `muster release` lets it start", self.name());
        if self.actor.is_admin && self.actor.name != run.spec.owner {
            self.hold_for_good(&why);
        } else if run.stage != Stage::Held {
            self.supervisor.leave_queue(id, self.step);
            self.step.runs.mark_changed_by(id, &self.actor.name);
            self.step.runs.hold(id, why, self.step.turn);
        }
        Ok(())
    }

    fn release(&mut self) -> Result<(), Status> {
        let (id, run) = (self.id, self.step.runs.unfinished(&self.id));
        if run.stage != Stage::Held && !run.is_held_by_admin {
            return Err(not_held(id));
        }
        if run.is_held_by_admin && !self.actor.is_admin {
            return Err(Status::permission_denied(format!(
                "an admin has held run {id:.8}, so only an admin may release it"
            )));
        }
        self.step.runs.mark_changed_by(id, &self.actor.name);
        self.step.runs.release(id, self.step.turn);
        Ok(())
    }

    fn requeue(&mut self, attempt: Option<u32>) -> Result<(), Status> {
        let (id, run) = (self.id, self.step.runs.unfinished(&self.id));
        if attempt.is_some_and(|attempt| attempt < run.attempt) || run.is_interrupted() {
            return Ok(());
        }
        self.refuse_if_stopping()?;
        require_format_3(self.step.turn.format)?;
        if run.state() != RunState::Running {
            return Err(Status::failed_precondition(format!("run {id:.8} is in the queue already")));
        }
        if run.spec.stdin || run.spec.terminal.is_some() {
            return Err(Status::failed_precondition(format!("run {id:.8} reads input, which cannot be read twice")));
        }
        self.step.runs.mark_changed_by(id, &self.actor.name);
        self.supervisor.interrupt(id, Cause::Requeued, format!("{} requeued it", self.name()), self.step);
        Ok(())
    }

    fn refuse_if_stopping(&self) -> Result<(), Status> {
        let run = self.step.runs.unfinished(&self.id);
        match run.stage {
            Stage::Stopping(_) => {
                Err(Status::failed_precondition(format!("run {:.8} is being stopped: {}", run.id, run.cause())))
            }
            _ => Ok(()),
        }
    }

    fn name(&self) -> &str {
        if self.actor.name.is_empty() { "a client" } else { &self.actor.name }
    }
}

pub fn not_held(id: RunId) -> Status {
    Status::failed_precondition(format!("run {id:.8} is not held; `muster why` says what it does"))
}

pub fn require_format_3(format: Format) -> Result<(), Status> {
    const REFUSAL: &str = "that needs the store's format 3, which comes once every GCS has release 0.3.0: see `muster members`, and the leader's log";
    if format >= Format::V3 { Ok(()) } else { Err(Status::failed_precondition(REFUSAL)) }
}
