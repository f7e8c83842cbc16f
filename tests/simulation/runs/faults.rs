//! Lost, late and repeated messages, nodes that die, break or hang, and pauses and crashes of the GCS. Work must go on
//! while the nodes' faults last, and nothing may be left over once they are healed.

use muster_gcs::nodes::death;
use muster_proto::v1::DeathCause;

use super::scheduling::single;
use super::*;
use crate::{for_each_seed, pluck};

/// A plan lasts as long again as its run has waited, which is a few minutes here, and several can follow each other.
const LONGEST_HOLD_UP: Duration = Duration::from_hours(1);
/// The highest of her limits.
const ANNS_CPUS: u8 = 5;

impl World {
    fn random_step(&mut self) {
        let node = self.rng.choice(self.nodes.keys().copied().collect::<Vec<_>>());
        match (self.rng.u32(..218), node) {
            (..12, _) => {
                let mut spec = RunSpec {
                    owner: self.rng.choice(["ann", "bob", "cy"]).unwrap().into(),
                    priority: self.rng.choice([0, 0, 0, -1, 1]).unwrap(),
                    time_limit_ms: self.rng.choice([None, Some(2000), Some(100_000)]).unwrap(),
                    deadline_ms: self.rng.choice([None, None, Some(0), Some(5000)]).unwrap(),
                    retries: self.rng.u32(..3),
                    preemptible: self.rng.bool(),
                    warning: self.rng.bool().then_some(v1::Warning { signal: 10, before_ms: 1000 }),
                    cwd: self.rng.choice(["", "", "", "a"]).unwrap().into(),
                    same: self.rng.choice(["", "zone"]).unwrap().into(),
                    ..self.random_spec()
                };
                spec.retry_on.extend((spec.retries > 0 && self.rng.bool()).then_some(v1::Cause::Failure as i32));
                if self.rng.u8(..3) == 0 {
                    let indexes = format!("3-{}:{}", self.rng.u32(3..60), self.rng.u32(1..3));
                    spec.array = Some(v1::Array { indexes, max_parallel: self.rng.u32(..4), ..Default::default() });
                    (spec.replicas, spec.same) = Default::default();
                }
                if self.rng.u8(..4) == 0 {
                    let known = self.shown.keys().map(RunId::to_string);
                    let count = self.rng.usize(1..3);
                    *(if self.rng.bool() { &mut spec.after } else { &mut spec.after_any }) =
                        self.rng.choose_multiple(known, count);
                }
                if let Err(refusal) = self.try_submit(spec) {
                    assert!(refusal.message().contains("may hold at once"), "{refusal}");
                }
            }
            (12..15, _) => {
                if let Some(run) = self.rng.choice(self.specs.keys().copied().collect::<Vec<_>>()) {
                    self.cancel(run);
                }
            }
            (15..50, _) => {
                let turns = self.rng.usize(1..8);
                self.commit(turns);
            }
            (50..120, _) => {
                pluck(&mut self.network, &mut self.rng).into_iter().for_each(|message| self.deliver(message))
            }
            (120..130, _) => self.disturb_a_message(),
            (130..133, Some(node)) => {
                let Node { ledger, processes, .. } = self.nodes.get_mut(&node).unwrap();
                processes.keys().for_each(|lease| _ = ledger.cut(*lease));
            }
            (133..148, Some(node)) => self.poll(node),
            (148..165, _) => {
                let mut rng = self.rng.fork();
                self.end_processes(|process| {
                    rng.choice([None, None, None, Some(0), Some(0), Some(1)])
                        .unwrap()
                        .or(process.is_stopping.then_some(143))
                });
            }
            (165..190, _) => self.gcs.pass(Duration::from_millis(self.rng.u64(..200))),
            // The GCS is paused.
            (190, _) => self.gcs.pass(Duration::from_secs(40)),
            (191, Some(node)) => _ = self.nodes.remove(&node),
            // A verdict, right or wrong.
            (192, _) => self.mark_dead(|world, _| world.rng.u8(..4) == 0),
            (193, Some(node)) => match self.rng.u8(..3) {
                0 => self.gcs.turn(|runs, turn| runs.undrain(node, turn)),
                1 => self.gcs.turn(|runs, turn| runs.drain(node, Time::NEVER, "", turn)),
                _ => self.gcs.turn(|runs, turn| runs.drain(node, turn.now + Duration::from_secs(2), "", turn)),
            },
            (194 | 195, _) => self.crash(),
            (196 | 197, _) if self.nodes.len() < 6 => _ = self.add_random_node(),
            (198, Some(node)) => self.nodes.get_mut(&node).unwrap().is_broken = true,
            (199, Some(node)) => self.nodes.get_mut(&node).unwrap().mend(),
            (200, Some(node)) => _ = self.restart_raylet(node),
            (201, Some(node)) => _ = self.reboot(node),
            (202..205, Some(node)) if self.gcs.nodes().live(&node).is_none() => _ = self.come_back(node),
            (205, Some(node)) => self.nodes.get_mut(&node).unwrap().is_wedged = true,
            (206..214, _) => self.control_a_run(),
            (214, _) => {
                let most = self.rng.u8(2..=ANNS_CPUS).into();
                self.limit("ann", CPU, most);
            }
            (215 | 216, Some(node)) => {
                let faulty = Vec::from_iter(self.rng.bool().then_some(0));
                self.break_gpus(node, &faulty);
            }
            (217, Some(node)) => {
                let reason = self.rng.bool().then(String::new);
                let _ = self.gcs.turn(|runs, turn| runs.drain_gpu(node, 1, reason, turn));
            }
            _ => {}
        }
    }

    /// It may be refused.
    fn control_a_run(&mut self) {
        let unfinished = self.shown.iter().filter(|(_, run)| !run.state().is_final()).map(|(id, _)| *id);
        let Some(run) = self.rng.choice(Vec::from_iter(unfinished)) else { return };
        let control = match self.rng.u8(..7) {
            0 => Control::Hold,
            1 | 2 => Control::Release,
            3 => Control::Requeue { attempt: None },
            4 => Control::CancelTask(self.rng.u32(3..20)),
            5 => update("priority", RunSpec { priority: self.rng.i32(-1..=2), ..RunSpec::default() }),
            _ => update(
                "time_limit_ms",
                RunSpec { time_limit_ms: Some(self.rng.u64(2000..100_000)), ..RunSpec::default() },
            ),
        };
        let _ = self.control(run, control);
    }

    /// A call fails, and its request is lost or arrives later all the same; or a report comes twice.
    fn disturb_a_message(&mut self) {
        match pluck(&mut self.network, &mut self.rng) {
            Some(Message::SetLeases { node, request, life }) => {
                self.network.push(Message::Reply { node, report: None, life });
                self.network.extend(self.rng.bool().then_some(Message::SetLeases { node, request, life: 0 }));
            }
            Some(Message::Reply { node, life, .. }) => self.network.push(Message::Reply { node, report: None, life }),
            Some(Message::Report(node, report)) => {
                self.network.extend([(); 2].map(|()| Message::Report(node, report.clone())))
            }
            Some(Message::Vouch(..)) | None => {}
        }
    }

    fn mark_dead(&mut self, mut is_dead: impl FnMut(&mut Self, &NodeId) -> bool) {
        for node in Vec::from_iter(self.gcs.nodes().all().map(|entry| entry.id)) {
            if is_dead(self, &node) {
                self.gcs.turn(|runs, turn| runs.mark_dead(node, death(DeathCause::Silent, "silent", turn.now), turn));
            }
        }
    }

    pub(super) fn crash(&mut self) {
        self.outboxes.clear();
        self.calling.clear();
        self.gcs.crash(self.rng.usize(..3), machine(self.gcs.life + 1, self.rng.u64(..)), Runs::restore);
        for (id, told) in &self.told {
            let kept = self.run(*id).describe();
            assert!(
                kept.version >= told.version && (!told.state().is_final() || kept == *told),
                "an acknowledged change was lost"
            );
        }
    }

    /// Only the network and the GCS are sound again. Whatever waits for the other nodes must not hold the sound ones:
    /// each of those is asked for whole, by a run that goes after all others.
    fn endure(&mut self) {
        self.mark_dead(|world, node| !world.nodes.contains_key(node));
        // So that whatever waits is overdue before they come.
        self.work_for(2 * OVERTAKE_FOR);
        let node_list = self.gcs.nodes();
        let sound =
            self.nodes.iter().filter(|(_, node)| !node.is_broken && !node.is_wedged && !node.ledger.cannot_launch());
        let sound = sound.filter_map(|(id, _)| node_list.live(id)).filter(|node| node.drain.is_none());
        let probes = Vec::from_iter(sound.map(|node| RunSpec {
            node: node.name.clone(),
            priority: -2,
            ..single(node.total.get(CPU).as_f64(), 0.0)
        }));
        let probes = Vec::from_iter(probes.into_iter().map(|spec| self.submit(spec)));
        for _ in 0..LONGEST_HOLD_UP.div_duration_f64(OVERTAKE_FOR) as u32 {
            if probes.iter().all(|probe| self.state_of(*probe) == RunState::Succeeded) {
                return;
            }
            self.work_for(OVERTAKE_FOR);
        }
        let stuck = probes.into_iter().filter(|probe| self.state_of(*probe) != RunState::Succeeded);
        panic!("a sound node stands idle: {:?}", Vec::from_iter(stuck.map(|probe| self.why(probe).summary)));
    }

    /// Every command that can end does so at once.
    fn work_for(&mut self, time: Duration) {
        self.gcs.pass(time);
        self.settle();
        while self.nodes.values().any(|node| node.processes.values().any(|it| node.can_end(it, self.gcs.now()))) {
            self.end_processes(|_| Some(0));
            self.settle();
        }
    }

    fn heal(&mut self) {
        for node in Vec::from_iter(self.nodes.keys().copied()) {
            let node = if self.gcs.nodes().live(&node).is_some() { node } else { self.come_back(node) };
            self.nodes.get_mut(&node).unwrap().mend();
            self.break_gpus(node, &[]);
            self.gcs.turn(|runs, turn| runs.undrain(node, turn));
            let _ = self.gcs.turn(|runs, turn| runs.drain_gpu(node, 1, None, turn));
        }
        self.limit("ann", CPU, ANNS_CPUS.into());
        self.gcs.turn(|runs, turn| runs.release_some("", turn));
        let mut quiet_rounds = 0;
        while quiet_rounds < 5 {
            let is_quiet = self.nodes.values().all(|node| node.processes.is_empty());
            quiet_rounds = if is_quiet { quiet_rounds + 1 } else { 0 };
            self.work_for(OVERTAKE_FOR);
        }
        self.settle();
    }
}

fn scenario(seed: u64, tells_before_storing: bool) {
    let mut world = World::new(seed);
    world.gcs.tells_before_storing = tells_before_storing;
    for (owner, most) in [("ann", ANNS_CPUS.into()), ("bob", 3.0)] {
        world.limit(owner, CPU, most);
        world.most_cpus.insert(owner.into(), most);
    }
    // A planted bug must not be able to lose them.
    (0..2).for_each(|_| world.commit(usize::MAX));
    for _ in 0..3 {
        world.add_random_node();
    }
    for _ in 0..600 {
        world.random_step();
        world.check();
    }
    world.endure();
    world.heal();
    for run in world.gcs.driver.stored().runs.in_order(.., false) {
        let why = world.why(run.id);
        let waits_for_another = run
            .spec
            .after
            .iter()
            .chain(&run.spec.after_any)
            .any(|id| !world.state_of(RunId::from_hex(id).unwrap()).is_final());
        assert!(
            why.summary.contains("no node could ever fit this") || waits_for_another,
            "run {} is stuck: {}",
            run.id,
            why.summary
        );
    }
    for Node { ledger, total, .. } in world.nodes.values() {
        assert_eq!(
            (ledger.report().leases, ledger.report().available),
            (vec![], total.to_map()),
            "a reservation leaked"
        );
    }
}

#[test]
fn faults_lose_nothing_and_stop_no_sound_node_and_healing_frees_everything() {
    for_each_seed(|seed| scenario(seed, false));
}

#[test]
#[should_panic(expected = "acknowledged")]
fn telling_before_storing_is_caught() {
    (0..100).for_each(|seed| scenario(seed, true));
}
