//! One run, and the form in which it is shown.

mod array;
mod attempts;
pub mod change;
mod ending;
mod input;
mod launch;
mod place;
mod record;
mod shape;
mod spec;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{RunId, Time, text};
use muster_proto::Word;
use muster_proto::v1::{self, Avoided, Cause, Goal, ResourceUse, RunSpec, RunState, Tools};

pub use self::array::Array;
pub use self::attempts::{AT_ONCE, Attempt, Attempts, pause_after};
pub use self::ending::{Ending, Reason};
pub use self::input::Input;
pub use self::place::{OutputLocation, Place, Placement};
pub use self::shape::{Lane, NAME_LABEL, OLD_RAYLET, Owner, Precedence, RunShape};
pub use self::spec::{Dependency, MAX_NOTICE, Spec, needs_format_3};
use crate::machine::Transition;
use crate::placement::Seq;

/// For a run that was stored before it could have its own.
const DEFAULT_LOST_AFTER: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// For other runs, or in the queue, or for its nodes to confirm its tentative leases, which are not stored.
    Waiting,
    /// It waits to be released: somebody has held it, or it may have run since the backup that it came from.
    Held,
    Running,
    /// Its processes are being stopped. This is what it becomes once they are gone, unless it is retried.
    Stopping(RunState),
    Finished(RunState),
}

/// What is large never changes, and is shared, so a run is cheap to copy on write.
#[derive(Clone)]
pub struct Run {
    pub id: RunId,
    pub seq: Seq,
    pub spec: Arc<RunSpec>,
    /// `None` if it sets no variable, or has ended.
    pub(super) env: Option<Arc<BTreeMap<String, String>>>,
    /// The names in `env`, which outlast it.
    pub(super) variables: Arc<[String]>,
    pub(super) tools: Option<Arc<Tools>>,
    /// It follows from `spec`, `avoided` and `attempts`: see [`Run::reshape`].
    pub(super) shape: Arc<RunShape>,
    pub(super) avoided: Arc<[Avoided]>,
    pub(super) array: Option<Box<Array>>,
    /// The runs that it has yet to see end.
    pub(super) waiting_for: Vec<RunId>,
    pub(super) stage: Stage,
    /// Why it is stopping.
    pub(super) stop_cause: Cause,
    /// `None` while it waits, and for an array.
    pub(super) placement: Option<Arc<Placement>>,
    pub(super) attempts: Attempts,
    /// How long a dead node is waited for. Its nodes were told this, so it does not follow the GCS's flag.
    pub lost_after: Duration,
    /// While it waits for a dead node, says which.
    pub out_of_touch: Option<String>,
    /// By its attempts that have ended. An array has this in its progress.
    pub(super) used: ResourceUse,
    pub(super) exit_code: Option<i32>,
    pub(super) message: String,
    pub attempt: u32,
    pub(super) cancelled_by: String,
    pub(super) changed_by: String,
    /// Its owner cannot release it. If it is running, it is held once it waits again.
    pub(super) is_held_by_admin: bool,
    /// A cancel has been acknowledged, so no attempt follows this one, however it ends.
    pub(super) is_cancelled: bool,
    /// It came from a backup, and no node has since reported it, so later attempts may already have run.
    pub(super) is_unconfirmed: bool,
    /// A node has said that it cannot stop one of its processes.
    pub(super) is_stuck: bool,
    pub(super) version: u64,
    /// When its present wait for a place began.
    pub queued_at: Time,
    pub submitted_at_ms: u64,
    pub started_at_ms: u64,
    pub ended_at_ms: u64,
}

impl Run {
    pub(super) fn new(id: RunId, seq: Seq, Spec { shown, env, tools, input, .. }: Spec, now: Time) -> Self {
        Self {
            id,
            seq,
            shape: Arc::new(RunShape::new(&shown, &[], None)),
            avoided: Arc::default(),
            spec: shown,
            variables: env.keys().cloned().collect(),
            array: input.map(|input| Box::new(Array::new(input))),
            waiting_for: Vec::new(),
            env: (!env.is_empty()).then(|| Arc::new(env)),
            tools: tools.map(Arc::new),
            stage: Stage::Waiting,
            stop_cause: Cause::Unspecified,
            placement: None,
            attempts: Attempts::default(),
            lost_after: DEFAULT_LOST_AFTER,
            out_of_touch: None,
            used: ResourceUse::default(),
            exit_code: None,
            message: String::new(),
            attempt: 0,
            cancelled_by: String::new(),
            changed_by: String::new(),
            is_held_by_admin: false,
            is_cancelled: false,
            is_unconfirmed: false,
            is_stuck: false,
            version: 0,
            queued_at: now,
            submitted_at_ms: now.unix_ms(),
            started_at_ms: 0,
            ended_at_ms: 0,
        }
    }

    /// For a run that is not in the queue.
    pub(super) fn reshape(&mut self) {
        let restart = self.attempts.restart(self.spec.replicas.unwrap_or(1) as usize);
        self.shape = Arc::new(RunShape::new(&self.spec, &self.avoided, restart));
    }

    pub fn state(&self) -> RunState {
        match self.stage {
            Stage::Held if self.is_array_under_way() => RunState::Running,
            Stage::Waiting | Stage::Held => RunState::Pending,
            Stage::Running | Stage::Stopping(_) => RunState::Running,
            Stage::Finished(state) => state,
        }
    }

    pub(super) fn replicas(&self) -> &[Place] {
        self.placement.as_ref().map_or(&[], |placement| &placement.replicas)
    }

    /// For a run that the caller knows to be one.
    pub(super) fn array(&self) -> &Array {
        self.array.as_ref().expect("it is an array")
    }

    pub(super) fn max_parallel(&self) -> Option<u32> {
        self.spec.array.as_ref().map(|array| array.max_parallel).filter(|most| *most > 0)
    }

    pub fn output_of(&self, rank: usize, attempt: u32) -> Option<OutputLocation> {
        let replicas =
            if attempt == self.attempt { self.replicas() } else { &self.attempts.placement_of(attempt)?.replicas };
        replicas.get(rank).map(Place::output)
    }

    pub(super) fn used(&self) -> ResourceUse {
        self.array.as_ref().map_or(self.used, |array| array.progress.used.unwrap_or_default())
    }

    fn run_time_ms(&self) -> u64 {
        if self.is_array_under_way() {
            self.ended_at_ms.saturating_sub(self.started_at_ms)
        } else {
            self.used.run_time_ms
        }
    }

    /// Whether its nodes pause it when they lose touch, so that a retry cannot run beside it.
    pub(super) fn is_pausable(&self) -> bool {
        self.spec.retries > 0
    }

    /// Whether another attempt follows one that has ended for this `cause`, after those that were `paid` for.
    pub(super) fn retries_after(&self, cause: Cause, paid: u32) -> bool {
        let is_covered = cause == Cause::Lost || self.spec.retry_on.contains(&cause.into());
        !self.is_cancelled && is_covered && paid < self.spec.retries
    }

    /// Whether another attempt follows if this one is lost, or is free.
    fn may_retry(&self) -> bool {
        !self.is_cancelled && self.attempt < self.spec.retries.saturating_add(self.attempts.free)
    }

    /// Whether it is being stopped, and then waits again.
    pub(super) fn will_retry(&self) -> bool {
        match self.stage {
            Stage::Stopping(RunState::Lost) => self.may_retry(),
            Stage::Stopping(RunState::Failed) => {
                self.may_retry() && self.spec.retry_on.contains(&self.stop_cause.into())
            }
            _ => false,
        }
    }

    /// Whether it is being stopped, and has its warning's time first.
    pub(super) fn is_interrupted(&self) -> bool {
        matches!(self.stage, Stage::Stopping(_)) && self.stop_cause.is_interruption()
    }

    /// Whether it is being stopped, and nothing would be gained by waiting for a dead node. A failure may yet turn out
    /// to be that node's doing.
    pub(super) fn is_ending_for_good(&self) -> bool {
        match self.stage {
            _ if self.is_interrupted() => false,
            Stage::Stopping(RunState::Lost | RunState::Failed) => !self.is_pausable() || !self.may_retry(),
            Stage::Stopping(_) => true,
            _ => false,
        }
    }

    /// Whether neither another run nor a pause keeps it waiting.
    pub(super) fn is_due(&self) -> bool {
        self.waiting_for.is_empty() && self.attempts.resumes_at.is_none()
    }

    pub fn is_held(&self) -> bool {
        self.stage == Stage::Held
    }

    /// Whether something other than a lack of resources keeps it waiting.
    pub fn waits_outside_the_queue(&self) -> bool {
        self.is_held() || (self.stage == Stage::Waiting && !self.is_due())
    }

    /// Of a gang, the rank that ended its latest attempt.
    pub fn failed_rank(&self) -> Option<u32> {
        Ending::rank_named_in(&self.message)
    }

    /// What the end of a dependency means for it: nothing, unless it needed a success that did not come.
    pub(super) fn ending_after(&self, dependency: Dependency) -> Option<Ending> {
        Ending::of_dependency(dependency).filter(|_| self.spec.after.contains(&dependency.id.to_string()))
    }

    /// What it wants of the leases that it has started.
    pub(super) fn goal(&self) -> Goal {
        if matches!(self.stage, Stage::Stopping(_)) { Goal::Stop } else { Goal::Run }
    }

    fn is_array_under_way(&self) -> bool {
        self.array.is_some() && self.started_at_ms > 0
    }

    pub fn as_dependency(&self) -> Dependency {
        Dependency { id: self.id, state: self.state() }
    }

    /// When its wait for a place ends, which may be [`Time::NEVER`]. An array waits only until its first task starts,
    /// and a run that has been interrupted has had its place in time.
    pub(super) fn expiry(&self) -> Time {
        let waits = matches!(self.stage, Stage::Waiting | Stage::Held) && !self.is_array_under_way();
        match self.spec.deadline_ms {
            Some(ms) if waits && self.is_due() && !self.attempts.was_interrupted() => {
                self.queued_at + Duration::from_millis(ms)
            }
            _ => Time::NEVER,
        }
    }

    pub fn describe(&self) -> v1::Run {
        v1::Run {
            id: self.id.to_string(),
            spec: Some((*self.spec).clone()),
            state: self.state().into(),
            nodes: self.replicas().iter().map(|replica| replica.node.to_string()).collect(),
            node_names: self.replicas().iter().map(|replica| replica.node_name.clone()).collect(),
            exit_code: if self.state().is_final() { self.exit_code } else { None },
            message: self.message.clone(),
            submitted_at_ms: self.submitted_at_ms,
            started_at_ms: self.started_at_ms,
            ended_at_ms: self.ended_at_ms,
            attempt: self.attempt,
            version: self.version,
            stuck: self.is_stuck,
            tasks: self.array.as_ref().map(|array| array.counts(self.state())).unwrap_or_default(),
            variables: self.variables.to_vec(),
            out_of_touch: self.out_of_touch.clone().unwrap_or_default(),
            run_time_ms: self.run_time_ms(),
            peak_memory: self.used().peak_memory,
            cpu_seconds: self.used().cpu_seconds(),
            owner: self.spec.owner.clone(),
            priority: self.spec.priority,
            avoided: self.avoided.to_vec(),
            cancelled_by: self.cancelled_by.clone(),
            changed_by: self.changed_by.clone(),
            preemptions: self.attempts.preemptions,
            earlier_attempts: self.attempts.describe(),
            gpu_devices: self.replicas().iter().flat_map(Place::granted_gpus).collect(),
            gpu_use: self.used().gpu_use(),
            peak_gpu_memory: self.used().peak_gpu_memory,
            held: self.is_held(),
        }
    }

    /// For a sentence about another run.
    pub(super) fn mention(&self) -> String {
        let name =
            if self.spec.name.is_empty() { String::new() } else { format!(" {}", text::excerpt(&self.spec.name)) };
        let owner = if self.spec.owner.is_empty() { String::new() } else { format!("{}'s ", self.spec.owner) };
        format!("{owner}run {:.8}{name}", self.id)
    }

    /// Why it is in its state, in a few words.
    pub(super) fn cause(&self) -> String {
        if let Some(sentence) = &self.out_of_touch {
            return sentence.clone();
        }
        match (self.stage, self.exit_code, self.replicas()) {
            _ if !self.message.is_empty() => self.message.clone(),
            (Stage::Finished(_), Some(code), _) => format!("it exited with {code}"),
            _ if !self.cancelled_by.is_empty() => format!("{} cancelled it", self.cancelled_by),
            _ if self.is_cancelled => "a client cancelled it".into(),
            (Stage::Running, _, []) => "its first tasks were placed".into(),
            _ if !self.waiting_for.is_empty() => self.describe_dependencies(),
            (_, _, []) => "it waits for a place".into(),
            (_, _, [only]) => format!("it was placed on {}", only.node_name),
            (_, _, [first, ..]) => format!("it was placed, with rank 0 on {}", first.node_name),
        }
    }

    fn describe_dependencies(&self) -> String {
        match self.waiting_for[..] {
            [] => String::new(),
            [only] => format!("it comes after run {only:.8}, which has not ended"),
            [first, ref others @ ..] => {
                format!(
                    "it comes after run {first:.8} and {}, which have not ended",
                    text::count(others.len(), "other")
                )
            }
        }
    }

    pub(super) fn transition(&self) -> Transition {
        Transition {
            id: self.id.to_string(),
            name: self.spec.name.clone(),
            state: if self.out_of_touch.is_none() { self.state().word() } else { "out of touch".into() },
            cause: self.cause(),
            owner: Some(self.spec.owner.clone()),
            is_failure: self.state() == RunState::Lost || self.out_of_touch.is_some(),
        }
    }
}
