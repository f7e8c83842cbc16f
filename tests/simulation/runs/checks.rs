//! What must hold after every step.

use muster_gcs::machine::Row;
use muster_proto::Word;

use super::*;

impl World {
    pub(super) fn check(&mut self) {
        self.gcs.driver.check_invariants();
        self.check_nodes();
        self.check_limits_and_consent();
        self.check_that_nothing_shown_is_undone();
        self.check_that_cancels_are_final();
        self.check_that_the_store_restores_to_memory();
    }

    /// `part` is a rank or a task.
    pub(super) fn check_start(&mut self, id: RunId, attempt: u32, part: usize) {
        assert!(self.ever_started.insert((id, attempt, part)), "run {id} was started twice");
        let run = self.run(id);
        let mut gang = (0..).map_while(|rank| run.output_of(rank, attempt));
        let is_whole = gang.all(|place| self.ever_reserved.contains(&place.lease));
        assert!(is_whole, "a gang started without all of its reservations");
        let mut dependencies = run.spec.after.iter().map(|id| self.state_of(RunId::from_hex(id).unwrap()));
        assert!(dependencies.all(|state| state == RunState::Succeeded), "run {id} started before its dependency");
        let mut others = run.spec.after_any.iter().map(|id| self.state_of(RunId::from_hex(id).unwrap()));
        assert!(others.all(RunState::is_final), "run {id} started before one that it comes after had ended");
    }

    /// Each result is what really happened, and stays. The counts agree with them.
    fn check_tasks(&mut self, id: RunId) {
        let run = self.catalog().get(id).unwrap().unwrap().describe();
        let mut counts = BTreeMap::new();
        for task in self.tasks(id) {
            *counts.entry(task.state().word()).or_default() += 1;
            if let Some(code) = task.exit_code {
                assert_eq!(self.exit_codes.get(&(id, task.attempt, task.index)), Some(&code), "{task:?}");
            }
            assert!(
                task.attempt <= self.specs[&id].retries || self.specs[&id].preemptible || self.requeued.contains(&id)
            );
            let shown = self.shown_tasks.get(&(id, task.index));
            assert!(shown.is_none_or(|shown| *shown == task), "an acknowledged result changed to {task:?}");
            if task.state().is_final() {
                self.shown_tasks.insert((id, task.index), task);
            }
        }
        for state in [RunState::Succeeded, RunState::Failed, RunState::Lost, RunState::Running].map(Word::word) {
            assert_eq!(run.tasks[&state], counts.get(&state).copied().unwrap_or(0), "{state} in {run:?}");
        }
    }

    fn check_that_nothing_shown_is_undone(&mut self) {
        let stored = self.gcs.driver.stored();
        // A GCS serves only once its first turn is stored.
        if !self.gcs.is_serving() {
            return;
        }
        for (id, before) in &self.shown {
            let now = stored.runs.rows.get_any(id).expect("a run that was acknowledged is gone").describe();
            let is_kept = if before.state().is_final() { now == *before } else { now.version >= before.version };
            assert!(is_kept, "an acknowledged change was undone: {before:?} is now {now:?}");
        }
        for run in stored.runs.rows.all() {
            let now = run.describe();
            if self.shown.insert(run.id, now.clone()).is_none_or(|before| before != now) && !now.tasks.is_empty() {
                self.check_tasks(run.id);
            }
        }
        let node_list = self.gcs.host.nodes();
        assert!(self.shown_dead.iter().all(|node| node_list.live(node).is_none()), "an acknowledged death was undone");
        self.shown_dead.extend(node_list.all().filter(|entry| entry.death.is_some()).map(|entry| entry.id));
    }

    /// The attempt that was under way may still be reaching its nodes. No other may begin.
    fn check_that_cancels_are_final(&self) {
        for (_, reply) in self.cancels.iter().filter(|(receipt, _)| receipt.is_acknowledged()) {
            let id = RunId::from_hex(&reply.id).unwrap();
            let now = self.run(id).describe();
            assert!(
                now.state() != RunState::Pending
                    && (now.attempt, now.started_at_ms) == (reply.attempt, reply.started_at_ms),
                "run {id} went on after an acknowledged cancel"
            );
            if let Some(running) = reply.tasks.get("running") {
                assert!(now.tasks["running"] <= *running, "array {id} took a lease after an acknowledged cancel");
                continue;
            }
            let mut started = self.ever_started.range((id, 0, 0)..).take_while(|(run, ..)| *run == id);
            assert!(started.all(|(_, attempt, _)| *attempt <= reply.attempt), "a cancelled run started again");
        }
    }

    fn check_that_the_store_restores_to_memory(&mut self) {
        if !self.gcs.has_stored_everything() || self.gcs.tells_before_storing || self.checked_disk == self.gcs.disk {
            return;
        }
        self.checked_disk = self.gcs.disk.clone();
        let state = |gcs: &Gcs<Runs>| {
            let runs = Vec::from_iter(gcs.machine().snapshot().runs.rows.all().map(Row::encode));
            (runs, Vec::from_iter(gcs.nodes().all().map(Row::encode)), gcs.machine().started_leases())
        };
        assert_eq!(state(&self.gcs.successor(machine(0, 0), Runs::restore)), state(&self.gcs));
    }

    /// Counted from what runs on the nodes, apart from the GCS's books. What it has given up on is beyond its reach.
    fn check_limits_and_consent(&self) {
        let wanted = BTreeSet::from_iter(self.gcs.machine().started_leases().into_iter().map(|(_, lease, _)| lease));
        let mut held = BTreeMap::<&str, f64>::new();
        for (lease, process) in self.nodes.values().flat_map(|node| &node.processes) {
            let spec = &self.specs[&process.run];
            if !spec.preemptible && wanted.contains(lease) {
                *held.entry(&spec.owner).or_default() += spec.resources[CPU];
            }
        }
        for (owner, most) in &self.most_cpus {
            assert!(held.get(&**owner).is_none_or(|held| held <= most), "{owner} is past their limit");
        }
        for (id, run) in self.shown.iter().filter(|(id, _)| !self.specs[id].preemptible) {
            let was_preempted = run.earlier_attempts.iter().any(|attempt| attempt.cause() == v1::Cause::Preempted);
            assert!(run.preemptions == 0 && !was_preempted, "run {id} was preempted without its consent");
        }
    }

    fn check_nodes(&self) {
        let mut attempts = BTreeMap::new();
        for (id, node @ Node { ledger, total, processes, .. }) in &self.nodes {
            ledger.check_invariants();
            // Counted from what the clients asked for, apart from the ledger's own books.
            let (mut used, mut devices) = (Resources::default(), BTreeMap::<u32, Quantity>::new());
            for process in processes.values() {
                let demand = Resources::parse(self.specs[&process.run].resources.clone()).unwrap();
                used.add(&demand);
                assert_eq!(process.grant.gpus.len(), demand.get(GPU).as_f64().ceil() as usize);
                for device in &process.grant.gpus {
                    let share = devices.entry(*device).or_default();
                    *share = *share + demand.get(GPU).min(Quantity::ONE);
                    assert!(
                        *share <= Quantity::ONE && Quantity::whole(u64::from(*device)) < total.get(GPU),
                        "a GPU is over-granted"
                    );
                }
                if !node.is_paused(process, self.gcs.now()) {
                    assert_eq!(
                        *attempts.entry((process.run, process.task)).or_insert(process.attempt),
                        process.attempt,
                        "two attempts run at once"
                    );
                }
            }
            assert!(total.covers(&used), "node {id} is over-granted");
        }
    }
}
