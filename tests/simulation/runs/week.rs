//! A week of a small team's work on 160 CPUs and 8 GPUs. `--nocapture` prints the figures of docs/performance.md.

use super::scheduling::single;
use super::*;

const WEEK: u32 = 7 * 24 * 60;
const CPUS: f64 = 160.0;

/// The kind that only backfill lets past a reservation.
const SHORT_AND_LIMITED: &str = "short run with a time limit";

const GPU_RUN: &str = "GPU run";
const BESIDE_FREE_GPUS: &str = "GPU run, while its GPUs were free";
const SWEEP: &str = "sweep point";

/// Times are in minutes.
struct Job {
    kind: &'static str,
    submitted: u32,
    length: u32,
    /// For how long it has waited although some node had enough GPUs free.
    beside_free_gpus: u32,
}

/// What arrives in one minute, each with its kind and its length. Seven in ten submissions have a time limit.
fn arrivals(rng: &mut fastrand::Rng) -> Vec<(&'static str, RunSpec, u32)> {
    let mut arrivals = Vec::new();
    for (kind, every, copies, spec, lengths) in [
        (SWEEP, 150, rng.u32(100..300), single(rng.u8(1..=2).into(), 0.0), 20..60),
        ("gang", 300, 1, spec(16.0, 0.0, rng.u32(2..=6), Strategy::StrictSpread), 60..240),
        (GPU_RUN, 60, 1, single(4.0, rng.u8(1..=2).into()), 60..300),
        ("short run", 20, 1, single(1.0, 0.0), 1..5),
    ] {
        if rng.u32(..every) == 0 {
            let owner = rng.choice(["ann", "bob", "cy", "di", "ed"]).unwrap().into();
            let time_limit_ms = (rng.u8(..10) < 7).then_some(u64::from(lengths.end) * 60_000);
            let kind = if kind == "short run" && time_limit_ms.is_some() { SHORT_AND_LIMITED } else { kind };
            let spec = RunSpec { owner, time_limit_ms, ..spec };
            arrivals.extend((0..copies).map(|_| (kind, spec.clone(), rng.u32(lengths.clone()))));
        }
    }
    arrivals
}

struct Rules {
    /// Of fair share.
    half_life: Duration,
    /// Each owner may hold the largest gang and one more node, and sweeps are preemptible and go last. A victim starts over.
    has_limits: bool,
}

impl Rules {
    /// With a short memory, short runs seldom wait for their owner's past, so their wait shows what backfill does.
    const PLAIN: Self = Self { half_life: Duration::from_mins(15), has_limits: false };
    const LENDING: Self = Self { half_life: Duration::from_hours(24), has_limits: true };
}

struct Figures {
    /// The share of CPUs, while work waits that fits the free ones.
    busy: f64,
    /// In minutes, of short runs with a time limit.
    short_wait_p95: u32,
    /// Likewise of GPU runs, without the time in which other GPU runs had the devices.
    gpu_wait_p95: u32,
    /// The share of CPU time that went to attempts which were preempted.
    lost: f64,
}

impl Figures {
    fn are_good(&self) -> bool {
        self.busy >= 0.9 && self.short_wait_p95 <= 15
    }
}

#[test]
fn cpus_are_busy_and_short_runs_pass_reservations() {
    assert!(week(Rules::PLAIN, |spec| spec).are_good());
}

#[test]
fn a_week_without_backfill_is_caught() {
    assert!(!week(Rules::PLAIN, |spec| RunSpec { time_limit_ms: None, ..spec }).are_good());
}

#[test]
fn with_limits_idle_machines_are_lent_and_little_is_lost() {
    let Figures { busy, gpu_wait_p95, lost, .. } = week(Rules::LENDING, |spec| spec);
    assert!(busy >= 0.97 && gpu_wait_p95 < 10 && lost < 0.04);
}

/// `as_submitted` has the last word on each spec.
fn week(Rules { half_life, has_limits }: Rules, as_submitted: fn(RunSpec) -> RunSpec) -> Figures {
    let seed = std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap());
    let (mut world, mut rng) = (World::new(seed), fastrand::Rng::with_seed(seed));
    world.gcs = Gcs::new(Runs::new(Config { half_life, ..config(1, seed) }));
    for gpus in [0, 0, 0, 0, 0, 0, 0, 0, 4, 4] {
        world.add_node(16, gpus, "a");
    }
    if has_limits {
        world.limit("", CPU, 112.0);
    }
    let (mut running, mut granted, mut lost) = (BTreeMap::<RunId, (Job, u32)>::new(), 0.0, 0.0);
    let (mut waiting, mut ends) = (BTreeMap::<RunId, Job>::new(), BTreeMap::new());
    let (mut waits, mut while_work_fits, mut while_any_waits) =
        (BTreeMap::<_, Vec<u32>>::new(), Vec::new(), Vec::new());
    for minute in 0..WEEK {
        world.end_processes(|process| (ends[&process.run] <= minute).then_some(0));
        running.retain(|run, _| ends[run] > minute);
        for (kind, spec, length) in arrivals(&mut rng) {
            let spec = if has_limits && kind == SWEEP { RunSpec { priority: -1, ..preemptible(spec) } } else { spec };
            waiting
                .insert(world.submit(as_submitted(spec)), Job { kind, submitted: minute, length, beside_free_gpus: 0 });
        }
        world.come_to_rest();
        while let victims @ [_, ..] = &world.stopping()[..] {
            for (run, (job, began)) in victims.iter().filter_map(|run| running.remove_entry(run)) {
                lost += f64::from(minute - began) * world.specs[&run].resources[CPU];
                waiting.insert(run, Job { submitted: minute, ..job });
            }
            world.come_to_rest();
        }
        let processes = Vec::from_iter(world.nodes.values().flat_map(|node| node.processes.values()));
        for process in &processes {
            if let Some(job) = waiting.remove(&process.run) {
                ends.insert(process.run, minute + job.length);
                waits.entry(job.kind).or_default().push(minute - job.submitted);
                waits
                    .entry(BESIDE_FREE_GPUS)
                    .or_default()
                    .extend((job.kind == GPU_RUN).then_some(job.beside_free_gpus));
                running.insert(process.run, (job, minute));
            }
        }
        let busy = processes.iter().map(|process| process.grant.resources[CPU]).sum::<f64>() / CPUS;
        granted += busy * CPUS;
        let free_gpus = |node: &Node| node.ledger.report().gpus_free.iter().sum::<f64>();
        let most_free = world.nodes.values().map(free_gpus).fold(0.0, f64::max);
        for (run, job) in waiting.iter_mut().filter(|(_, job)| job.kind == GPU_RUN) {
            job.beside_free_gpus += u32::from(world.specs[run].resources[GPU] <= most_free);
        }
        let empty_nodes = world.nodes.values().filter(|node| node.processes.is_empty()).count() as u32;
        // No order could give free CPUs to a run that lacks a GPU, or to a gang that lacks whole nodes.
        let fits = |(id, job): (&RunId, &Job)| match job.kind {
            GPU_RUN => false,
            "gang" => world.specs[id].replicas <= Some(empty_nodes),
            _ => true,
        };
        while_work_fits.extend(waiting.iter().any(fits).then_some(busy));
        while_any_waits.extend((!waiting.is_empty()).then_some(busy));
        // The review of reservations takes a few short steps.
        for milliseconds in [31_000, 5, 5, 5, 28_985] {
            world.gcs.pass(Duration::from_millis(milliseconds));
        }
    }

    waiting.values().for_each(|job| waits.entry(job.kind).or_default().push(WEEK - job.submitted));
    waits.values_mut().for_each(|waits| waits.sort());
    let percentile = |waits: &[u32], percent: usize| waits[(waits.len() - 1) * percent / 100];
    for (kind, waits) in &waits {
        let [median, tail, most] = [50, 95, 100].map(|percent| percentile(waits, percent));
        println!("{} × {kind}: waited {median} min in the median, {tail} at p95, {most} at most", waits.len());
    }
    let mean = |shares: &[f64]| shares.iter().sum::<f64>() / shares.len() as f64;
    for (when, shares) in [("work that fits", &while_work_fits), ("any work", &while_any_waits)] {
        println!(
            "{:.1}% of CPUs were busy in the {} minutes in which {when} waited",
            100.0 * mean(shares),
            shares.len()
        );
    }
    println!("{:.1}% of the work was lost to preemption", 100.0 * lost / granted);
    assert!(while_work_fits.len() > WEEK as usize / 3, "the cluster was too idle for its order to matter");
    let [short_wait_p95, gpu_wait_p95] = [SHORT_AND_LIMITED, BESIDE_FREE_GPUS].map(|kind| percentile(&waits[kind], 95));
    Figures { busy: mean(&while_work_fits), short_wait_p95, gpu_wait_p95, lost: lost / granted }
}
