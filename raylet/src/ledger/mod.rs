//! The node's own account of its leases, which has the last word on every grant. It does no I/O.

mod adoption;
mod batch;
mod devices;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{Gpus, Labels, Quantity, Resources, text};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{
    Cause, Goal, Gpu, Grant, HeldLease, Lack, Launch, MAX_LEASES, NODE_PROTOCOL, ResourceReport, ResourceUse, Sequence,
    TaskInput, TaskResult, Usage, WantedLease,
};

use self::batch::Batch;
use self::devices::Devices;
pub use self::devices::Reading;

const MAX_MESSAGE_BYTES: usize = 384;

#[derive(Debug, PartialEq)]
pub enum Action {
    /// [`Ledger::on_exit`] must follow, once every process is gone, or else [`Ledger::on_launch_failed`]. For a
    /// `task`, which is the first of a batch, [`Ledger::on_task_ended`] takes the place of the former.
    Start {
        lease: u64,
        grant: Grant,
        launch: Box<Launch>,
        task: Option<TaskInput>,
    },
    Stop(u64),
    Adjust(u64, Adjustment),
}

/// Of a lease that is running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adjustment {
    Warn,
    /// An [`Action::Stop`] may follow, and cuts the warning's time short.
    WarnAndStop,
    TimeLimit(u64),
}

#[derive(Default)]
struct Lease {
    held: HeldLease,
    /// Empty once the lease has ended.
    resources: Resources,
    gpus: Vec<u32>,
    batch: Batch,
    /// So far, by the command that is running.
    using: Option<ResourceUse>,
    /// Likewise, of its GPUs.
    gpu_use: ResourceUse,
    /// One of its GPUs has failed under it.
    gpu_fault: Option<String>,
    /// As its command was last told.
    time_limit_ms: Option<u64>,
    is_warned: bool,
    is_stopping: bool,
    /// It is stopping, and still has its warning's time.
    has_notice: bool,
    /// The GCS no longer lists it, so it goes as soon as it has ended.
    is_unwanted: bool,
    /// No shim has owned to it, but one that is unidentified may hold it.
    is_presumed: bool,
}

impl Lease {
    /// A refusal is remembered, so that the GCS is told of it and no repeat can undo it.
    fn refused(id: u64, never_started: bool) -> Self {
        let message = if never_started { "its raylet restarted" } else { "" }.into();
        let held = HeldLease { id, state: State::Ended.into(), never_started, message, ..HeldLease::default() };
        Self { held, ..Self::default() }
    }

    fn presumed(id: u64) -> Self {
        let held = HeldLease { id, state: State::Running.into(), ..HeldLease::default() };
        Self { held, is_presumed: true, ..Self::default() }
    }

    /// Adds what only the ledger knows to the result of the command that has just ended.
    fn complete(&mut self, result: &mut TaskResult) {
        result.used = Some(std::mem::take(&mut self.gpu_use).and(result.used));
        if let Some(fault) = self.gpu_fault.clone() {
            result.message = fault;
            result.set_cause(Cause::Lost);
        }
        result.message = text::clipped(&result.message, MAX_MESSAGE_BYTES).into();
    }

    /// Follows what the GCS now wants of a command that is to go on.
    fn adjust(&mut self, WantedLease { warn, time_limit_ms, .. }: &WantedLease) -> [Option<Adjustment>; 2] {
        if self.held.state() != State::Running {
            return [None; 2];
        }
        let limit = time_limit_ms.filter(|limit| self.time_limit_ms.replace(*limit) != Some(*limit));
        let was_warned = std::mem::replace(&mut self.is_warned, *warn);
        [limit.map(Adjustment::TimeLimit), (*warn && !was_warned).then_some(Adjustment::Warn)]
    }
}

/// What the ledger must ask of the machine.
pub trait Host {
    /// A port that is free, and stays so while the lease lasts.
    fn claim_port(&mut self, lease: u64) -> Option<u16>;

    /// For a lease that this raylet does not have. False only if no earlier one can have started it either.
    fn may_have_started(&self, lease: u64) -> bool;
}

/// For a node that starts no process.
impl Host for () {
    fn claim_port(&mut self, _: u64) -> Option<u16> {
        Some(1)
    }

    fn may_have_started(&self, _: u64) -> bool {
        true
    }
}

pub struct Ledger {
    total: Resources,
    labels: Labels,
    available: Resources,
    gpus: Gpus,
    devices: Devices,
    leases: BTreeMap<u64, Lease>,
    usage: Usage,
    applied: Sequence,
    version: u64,
    is_closing: bool,
    /// Why the node cannot start commands. Meanwhile nothing is granted.
    launch_fault: Option<String>,
    /// Likewise, while its health check fails.
    health_fault: Option<String>,
    /// Likewise, while its GPUs' driver hangs.
    driver_fault: Option<String>,
    why_no_cgroups: String,
    /// The latest reading of this node's clock at which the GCS is known to have held the node alive.
    renewed_at: Duration,
    /// Leases that were taken over need more than the node now offers.
    is_overcommitted: bool,
    /// How many shims have not said what they hold. Any resource may be theirs, so meanwhile nothing is granted.
    unidentified_shims: usize,
}

impl Ledger {
    pub fn new(total: Resources, labels: Labels) -> Self {
        Self {
            available: total.clone(),
            gpus: Gpus::idle(total.get(GPU).as_f64() as usize, 0),
            total,
            labels,
            leases: BTreeMap::new(),
            usage: Usage::default(),
            applied: Sequence::default(),
            version: 1,
            is_closing: false,
            devices: Devices::default(),
            launch_fault: None,
            health_fault: None,
            driver_fault: None,
            why_no_cgroups: String::new(),
            renewed_at: Duration::ZERO,
            is_overcommitted: false,
            unidentified_shims: 0,
        }
    }

    /// The last `slices` of the `gpus` are MIG slices.
    pub fn with_gpus(mut self, gpus: Vec<Gpu>, slices: usize) -> Self {
        (self.devices.shown, self.gpus.slices) = (gpus, slices);
        self
    }

    /// A list that is late or repeated changes nothing, so it cannot bring an ended lease back.
    pub fn set_leases(&mut self, sequence: Sequence, wanted: Vec<WantedLease>, host: &mut impl Host) -> Vec<Action> {
        if (sequence.epoch, sequence.number) <= (self.applied.epoch, self.applied.number) {
            return Vec::new();
        }
        self.applied = sequence;
        self.version += 1;
        let mut actions = Vec::new();
        let listed = BTreeSet::from_iter(wanted.iter().map(|lease| lease.id));
        for id in Vec::from_iter(self.leases.keys().copied().filter(|id| !listed.contains(id))) {
            self.leases.entry(id).and_modify(|lease| lease.is_unwanted = true);
            actions.extend(self.stop(id));
        }
        for mut lease in wanted {
            let id = lease.id;
            let goal = lease.goal();
            if !self.leases.contains_key(&id) {
                let granted = match (goal, lease.grant.take()) {
                    (Goal::Reserve, Some(grant)) => self.grant(id, grant, host),
                    (Goal::Run | Goal::Stop, _) if self.unidentified_shims > 0 => Some(Lease::presumed(id)),
                    _ => None,
                };
                let refused = || Lease::refused(id, goal != Goal::Reserve && !host.may_have_started(id));
                self.leases.insert(id, granted.unwrap_or_else(refused));
            }
            match goal {
                Goal::Run => {
                    actions.extend(lease.launch.take().and_then(|launch| self.start(id, launch)));
                    let adjustments = self.leases.get_mut(&id).expect("it was listed").adjust(&lease);
                    actions.extend(adjustments.into_iter().flatten().map(|it| Action::Adjust(id, it)));
                }
                Goal::Stop if lease.warn => actions.extend(self.give_notice(id)),
                Goal::Stop => actions.extend(self.stop(id)),
                Goal::Reserve | Goal::Unspecified => {}
            }
        }
        actions
    }

    pub fn on_exit(&mut self, id: u64, exit_code: i32, message: &str) {
        if let Some(Lease { held, .. }) = self.leases.get_mut(&id) {
            held.exit_code = Some(exit_code);
            held.message = text::clipped(message, MAX_MESSAGE_BYTES).to_owned();
            self.end(id);
        }
    }

    /// An [`Ledger::on_exit`] with all that is known of the command.
    pub fn on_result(&mut self, id: u64, mut result: TaskResult) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        lease.complete(&mut result);
        lease.held.used =
            Some(ResourceUse { run_time_ms: result.run_time_us / 1000, ..result.used.unwrap_or_default() });
        (lease.held.printed, lease.held.cause) = (result.printed, result.cause);
        self.on_exit(id, result.exit_code, &result.message);
    }

    /// `since` the last readings. A command whose device has failed is stopped, since it may hang.
    pub fn on_gpus_read(&mut self, readings: Vec<Reading>, since: Duration) -> Vec<Action> {
        self.version += u64::from(self.devices.read(readings));
        let mut failed = Vec::new();
        for (id, lease) in self.leases.iter_mut().filter(|(_, lease)| lease.held.state() == State::Running) {
            let share = lease.resources.get(GPU).as_f64().min(1.0);
            lease.gpu_use = lease.gpu_use.and(Some(self.devices.use_of(&lease.gpus, share, since)));
            if let (None, fault @ Some(_)) = (&lease.gpu_fault, self.devices.fault_among(&lease.gpus)) {
                lease.gpu_fault = fault;
                failed.push(*id);
            }
        }
        failed.into_iter().filter_map(|id| self.stop(id)).collect()
    }

    pub fn faulty_gpus(&self) -> Vec<u32> {
        self.devices.faulty().collect()
    }

    /// Nothing is granted while there is a `fault`.
    pub fn set_health(&mut self, fault: Option<String>) {
        self.version += u64::from(self.health_fault != fault);
        self.health_fault = fault;
    }

    pub fn set_driver_fault(&mut self, fault: Option<String>) {
        self.version += 1;
        self.driver_fault = fault;
    }

    pub fn on_using(&mut self, id: u64, using: ResourceUse) {
        if let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.using != Some(using)) {
            lease.using = Some(using);
            self.version += 1;
        }
    }

    pub fn set_why_no_cgroups(&mut self, why: String) {
        self.version += u64::from(self.why_no_cgroups != why);
        self.why_no_cgroups = why;
    }

    /// The command has not run, through the node's fault. Nothing more is granted until [`Ledger::recover`].
    pub fn on_launch_failed(&mut self, id: u64, cause: &str) {
        self.launch_fault = Some(format!("it cannot start commands: {cause}"));
        self.on_lacking(id, Lack::Unspecified, cause);
    }

    /// The command has not run, for want of something that others may not need.
    pub fn on_lacking(&mut self, id: u64, lack: Lack, cause: &str) {
        if let Some(Lease { held, .. }) = self.leases.get_mut(&id) {
            (held.never_started, held.lacks) = (true, lack.into());
            held.message = text::clipped(cause, MAX_MESSAGE_BYTES).into();
            self.end(id);
        }
    }

    pub fn recover(&mut self) {
        self.launch_fault = None;
        self.version += 1;
    }

    /// The command's processes cannot be stopped, so it goes on holding its resources.
    pub fn on_stuck(&mut self, id: u64, trouble: String) {
        if let Some(Lease { held, .. }) = self.leases.get_mut(&id) {
            held.message = trouble;
            self.version += 1;
        }
    }

    /// Stops everything, and grants nothing more.
    pub fn close(&mut self) -> Vec<Action> {
        self.is_closing = true;
        self.version += 1;
        let mut evicted = Vec::new();
        for lease in self.leases.values_mut().filter(|lease| lease.held.state() != State::Ended) {
            lease.held.evicted = true;
            if lease.held.state() == State::Reserved {
                lease.held.message = "it was shutting down".into();
            }
            evicted.push(lease.held.id);
        }
        evicted.into_iter().filter_map(|id| self.stop(id)).collect()
    }

    /// Small movements are ignored, so that an idle node stays unchanged and is polled less.
    pub fn measure(&mut self, usage: Usage) {
        let cpu_moved = (usage.cpu - self.usage.cpu).abs() >= (self.total.get(CPU).as_f64() / 20.0).max(0.1);
        let memory_moved =
            usage.memory_bytes.abs_diff(self.usage.memory_bytes) as f64 >= self.total.get(MEMORY).as_f64() / 50.0;
        if cpu_moved || memory_moved || self.usage.memory_bytes == 0 {
            self.usage = usage;
            self.version += 1;
        }
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn cannot_launch(&self) -> bool {
        self.launch_fault.is_some()
    }

    /// Whether a command runs, or has ended with a result that the GCS has yet to take.
    pub fn has_work(&self) -> bool {
        let mut held = self.leases.values().map(|lease| &lease.held);
        self.unidentified_shims > 0
            || held.any(|held| held.state() == State::Running || held.exit_code.is_some() || !held.results.is_empty())
    }

    pub fn state_of(&self, id: u64) -> Option<State> {
        self.leases.get(&id).map(|lease| lease.held.state())
    }

    pub fn count(&self, state: State) -> usize {
        self.leases.values().filter(|lease| lease.held.state() == state).count()
    }

    pub fn report(&self) -> ResourceReport {
        let (mut available, mut gpus) = (self.available.clone(), self.gpus.clone());
        available.set(GPU, available.get(GPU) - gpus.set_aside(self.devices.faulty()));
        let using = |(id, lease): (&u64, &Lease)| Some((*id, lease.gpu_use.and(Some(lease.using?))));
        ResourceReport {
            version: self.version,
            total: self.total.to_map(),
            available: if self.is_closing { BTreeMap::new() } else { available.to_map() },
            labels: self.labels.clone(),
            usage: Some(self.usage),
            leases: self.leases.values().map(|lease| lease.held.clone()).collect(),
            applied: Some(self.applied),
            fault: self.fault().unwrap_or_default().into(),
            protocol: NODE_PROTOCOL,
            gives_notice: true,
            lease_use: self.leases.iter().filter_map(using).collect(),
            why_no_cgroups: self.why_no_cgroups.clone(),
            gpu_slices: self.gpus.slices as u32,
            gpus: self.describe_gpus(),
            gpus_free: gpus.free.iter().map(|free| free.as_f64()).collect(),
        }
    }

    /// `None` if nothing has changed since the version `known`.
    pub fn report_unless(&self, known: u64) -> Option<ResourceReport> {
        (self.version != known).then(|| self.report())
    }

    fn describe_gpus(&self) -> Vec<Gpu> {
        let mut gpus = self.devices.shown.clone();
        for lease in self.leases.values().filter(|lease| lease.held.state() != State::Ended) {
            let held = gpus.iter_mut().filter(|gpu| lease.gpus.contains(&gpu.index));
            held.for_each(|gpu| gpu.holders.push(lease.held.run_id.clone()));
        }
        gpus
    }

    /// Why nothing is granted.
    fn fault(&self) -> Option<&str> {
        if self.unidentified_shims > 0 {
            return Some("it runs a command that its raylet cannot take over; see the raylet's log");
        }
        [&self.launch_fault, &self.health_fault, &self.driver_fault].into_iter().find_map(Option::as_deref)
    }

    fn grant(&mut self, id: u64, grant: Grant, host: &mut impl Host) -> Option<Lease> {
        let resources = Resources::parse(grant.resources).ok()?;
        let gpus = resources.get(GPU);
        let fits = self.available.covers(&resources)
            && Gpus::check_demand(gpus).is_ok()
            && self.gpus.can_give(gpus, &grant.gpus)
            && self.devices.fault_among(&grant.gpus).is_none();
        if !fits || self.is_closing || self.fault().is_some() || self.leases.len() >= MAX_LEASES {
            return None;
        }
        let port = if grant.needs_port { host.claim_port(id)?.into() } else { 0 };
        self.available.subtract(&resources);
        self.gpus.take(gpus, &grant.gpus);
        let held = HeldLease {
            id,
            run_id: text::clipped(&grant.run_id, 64).into(),
            state: State::Reserved.into(),
            port,
            ..HeldLease::default()
        };
        Some(Lease { held, resources, gpus: grant.gpus, ..Lease::default() })
    }

    fn start(&mut self, id: u64, mut launch: Launch) -> Option<Action> {
        let lease = self.leases.get_mut(&id).filter(|lease| lease.held.state() == State::Reserved)?;
        lease.held.set_state(State::Running);
        lease.time_limit_ms = launch.time_limit_ms;
        lease.batch.remaining = std::mem::take(&mut launch.tasks).into();
        let (run_id, resources) = (lease.held.run_id.clone(), lease.resources.to_map());
        let grant = Grant { run_id, resources, gpus: lease.gpus.clone(), needs_port: false };
        Some(Action::Start { lease: id, grant, launch: Box::new(launch), task: lease.batch.remaining.pop_front() })
    }

    fn give_notice(&mut self, id: u64) -> Option<Action> {
        let lease = self.leases.get_mut(&id)?;
        if lease.held.state() != State::Running {
            return self.stop(id);
        }
        let is_new = !std::mem::replace(&mut lease.is_stopping, true);
        lease.has_notice |= is_new;
        is_new.then_some(Action::Adjust(id, Adjustment::WarnAndStop))
    }

    fn stop(&mut self, id: u64) -> Option<Action> {
        let lease = self.leases.get_mut(&id)?;
        if lease.held.state() == State::Running {
            let is_new = !std::mem::replace(&mut lease.is_stopping, true) || std::mem::take(&mut lease.has_notice);
            return is_new.then_some(Action::Stop(id));
        }
        lease.held.never_started |= lease.held.state() == State::Reserved;
        self.end(id);
        None
    }

    /// The one place where resources come back.
    fn end(&mut self, id: u64) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        let resources = std::mem::take(&mut lease.resources);
        self.available.add(&resources);
        self.gpus.give_back(resources.get(GPU), &std::mem::take(&mut lease.gpus));
        lease.held.set_state(State::Ended);
        lease.using = None;
        lease.held.results.append(&mut lease.batch.unreported);
        if lease.is_unwanted {
            self.leases.remove(&id);
        }
        if self.is_overcommitted {
            self.recount();
        }
        self.version += 1;
    }

    /// No resource and no device is granted beyond its total, and none has leaked.
    pub fn check_invariants(&self) {
        let mut resources = self.available.clone();
        let mut gpus = self.gpus.clone();
        for lease in self.leases.values() {
            resources.add(&lease.resources);
            gpus.give_back(lease.resources.get(GPU), &lease.gpus);
        }
        assert_eq!(resources, self.total);
        assert!(gpus.free.iter().all(|share| *share == Quantity::ONE), "{gpus:?}");
    }
}

#[cfg(test)]
mod tests;
