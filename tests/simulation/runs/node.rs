//! A node: the real ledger, and a model of its shims, their commands and its clock.

use super::*;

pub struct Process {
    pub run: RunId,
    pub task: Option<u32>,
    pub attempt: u32,
    pub grant: v1::Grant,
    /// Of the earlier tasks of its batch, as its shim keeps them.
    pub results: Vec<v1::TaskResult>,
    pub pause_after: Option<Duration>,
    pub is_stopping: bool,
    pub is_warned: bool,
    /// It was paused when it was told to stop, so it never runs again.
    pub is_killed: bool,
}

pub struct Node {
    pub ledger: Ledger,
    pub total: Resources,
    /// By lease.
    pub processes: BTreeMap<u64, Process>,
    /// It fails to start whatever it is given.
    pub is_broken: bool,
    /// None of its processes ends, even if it is killed.
    pub is_wedged: bool,
    /// Those whose lease has ended, with the exit code, until the GCS is done with them.
    pub ended: BTreeMap<u64, (Process, i32)>,
    pub started: Started,
    /// How fast its clock runs.
    pub clock_rate: f64,
    /// As its shims were last told.
    pub vouched_at: Duration,
    /// Its earlier ids.
    pub lineage: Vec<NodeId>,
    pub labels: Labels,
}

/// The leases that a machine has a record of starting. It proves nothing after a reboot.
#[derive(Default)]
pub struct Started {
    pub leases: BTreeSet<u64>,
    pub has_rebooted: bool,
}

impl ledger::Host for Started {
    fn claim_port(&mut self, _: u64) -> Option<u16> {
        Some(1)
    }

    fn may_have_started(&self, lease: u64) -> bool {
        self.has_rebooted || self.leases.contains(&lease)
    }
}

impl Node {
    pub fn clock(&self, now: Time) -> Duration {
        (now - Time::default()).mul_f64(self.clock_rate)
    }

    pub fn is_paused(&self, process: &Process, now: Time) -> bool {
        process.is_killed || process.pause_after.is_some_and(|after| self.clock(now) >= self.vouched_at + after)
    }

    pub fn mend(&mut self) {
        (self.is_broken, self.is_wedged) = (false, false);
        self.ledger.recover();
    }

    pub fn can_end(&self, process: &Process, now: Time) -> bool {
        !self.is_wedged && (process.is_stopping || !self.is_paused(process, now))
    }

    pub fn vouch(&mut self, at: Duration) {
        self.ledger.renew_permit(at);
        self.vouched_at = self.vouched_at.max(self.ledger.renewed_at().unwrap_or_default());
    }
}

impl World {
    pub(super) fn set_leases(&mut self, id: NodeId, request: SetLeasesRequest) -> Arc<Report> {
        let Node { ledger, started, ended, .. } = self.nodes.get_mut(&id).unwrap();
        let actions = ledger.set_leases(request.sequence.unwrap(), request.leases, started);
        ended.retain(|lease, _| ledger.state_of(*lease).is_some());
        self.perform(id, actions);
        self.nodes.get_mut(&id).unwrap().vouch(Duration::ZERO);
        let held = self.nodes[&id].ledger.report().leases.into_iter();
        let reserved = held.filter(|lease| lease.state() == v1::held_lease::State::Reserved);
        self.ever_reserved.extend(reserved.map(|lease| lease.id));
        self.report_of(id)
    }

    /// Those of the node's GPUs are faulty, and its others are sound.
    pub(super) fn break_gpus(&mut self, id: NodeId, faulty: &[u32]) {
        let Node { ledger, total, .. } = self.nodes.get_mut(&id).unwrap();
        let reading =
            |index| Reading { fault: if faulty.contains(&index) { "Xid 79" } else { "" }.into(), ..Reading::default() };
        let actions = ledger.on_gpus_read((0..total.get(GPU).as_f64() as u32).map(reading).collect(), Duration::ZERO);
        self.perform(id, actions);
    }

    fn perform(&mut self, id: NodeId, actions: Vec<Action>) {
        for action in actions {
            let node = &self.nodes[&id];
            let is_paused = |lease| node.is_paused(&node.processes[lease], self.gcs.now());
            let is_killed = matches!(&action, Action::Stop(lease) | Action::Adjust(lease, Adjustment::WarnAndStop) if is_paused(lease));
            let Node { ledger, processes, is_broken, started, labels, .. } = self.nodes.get_mut(&id).unwrap();
            match action {
                Action::Stop(lease) => {
                    processes.entry(lease).and_modify(|it| (it.is_stopping, it.is_killed) = (true, is_killed));
                }
                Action::Adjust(lease, Adjustment::WarnAndStop) => {
                    processes
                        .entry(lease)
                        .and_modify(|it| (it.is_warned, it.is_stopping, it.is_killed) = (true, true, is_killed));
                }
                Action::Adjust(lease, Adjustment::Warn) => {
                    _ = processes.entry(lease).and_modify(|it| it.is_warned = true)
                }
                Action::Adjust(_, Adjustment::TimeLimit(_)) => {}
                // Each zone has a directory of its name.
                Action::Start { lease, launch, .. } if !["", &labels["zone"]].contains(&&*launch.cwd) => {
                    ledger.on_lacking(lease, v1::Lack::Directory, "it lacks the directory");
                }
                Action::Start { lease, .. } if *is_broken => ledger.on_launch_failed(lease, "it is broken"),
                Action::Start { lease, grant, launch, task } => {
                    started.leases.insert(lease);
                    let run = RunId::from_hex(&launch.env["MUSTER_RUN_ID"]).unwrap();
                    let attempt = launch.env["MUSTER_ATTEMPT"].parse().unwrap();
                    let task = task.map(|task| task.index);
                    let pause_after = launch.pause_after_ms.map(Duration::from_millis);
                    let (results, is_stopping, is_warned, is_killed) = Default::default();
                    processes.insert(
                        lease,
                        Process { run, task, attempt, grant, results, pause_after, is_stopping, is_warned, is_killed },
                    );
                    self.check_start(
                        run,
                        attempt,
                        task.map_or_else(|| launch.env["RANK"].parse().unwrap(), |it| it as _),
                    );
                }
            }
        }
    }

    /// Ends the processes that `ends` picks, with that exit code. The next task of a batch then starts.
    pub(super) fn end_processes(&mut self, mut ends: impl FnMut(&Process) -> Option<i32>) {
        let mut started = Vec::new();
        for node in self.nodes.values_mut() {
            for (lease, mut process) in std::mem::take(&mut node.processes) {
                let can_end = node.can_end(&process, self.gcs.now());
                let Some(exit_code) = ends(&process).filter(|_| can_end) else {
                    node.processes.insert(lease, process);
                    continue;
                };
                let result = v1::TaskResult { exit_code, ..Default::default() };
                let next = match process.task {
                    Some(task) => {
                        self.exit_codes.insert((process.run, process.attempt, task), exit_code);
                        node.ledger.on_task_ended(lease, result.clone())
                    }
                    None => {
                        node.ledger.on_result(lease, result.clone());
                        None
                    }
                };
                match next {
                    Some(next) if !node.is_broken => {
                        started.push((process.run, process.attempt, next.index as usize));
                        process.task = Some(next.index);
                        process.results.push(result);
                        node.processes.insert(lease, process);
                        continue;
                    }
                    Some(_) => node.ledger.on_launch_failed(lease, "it is broken"),
                    None => {}
                }
                if !process.is_stopping {
                    node.ended.insert(lease, (process, exit_code));
                }
            }
        }
        started.into_iter().for_each(|(run, attempt, task)| self.check_start(run, attempt, task));
    }
}
