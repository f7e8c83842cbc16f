//! A month of jobs of 1 to 64 GPUs on 512, of which one fails every 16 hours. `--ignored --nocapture` prints the figures
//! of docs/performance.md.

use super::*;

const NODES: usize = 64;
const GPUS: usize = 8 * NODES;
/// Times are in minutes.
const STEP: u32 = 5;
const MONTH: u32 = 30 * 24 * 60;
/// The first days fill the cluster, and do not count.
const WARM_UP: u32 = 2 * 24 * 60;
const BETWEEN_FAULTS: u32 = 16 * 60;
/// GPUs, and jobs of that size in 200.
const SIZES: [(u32, usize); 7] = [(1, 110), (2, 24), (4, 20), (8, 30), (16, 8), (32, 5), (64, 3)];

struct Job {
    gpus: u32,
    submitted: u32,
    /// It resumes from a checkpoint.
    left: u32,
    has_started: bool,
}

/// Lengths are spread evenly in their logarithm, from 10 minutes to a day. Seven in ten have a limit of up to twice that.
fn arrival(rng: &mut fastrand::Rng, now: u32) -> (RunSpec, Job) {
    let gpus = SIZES.iter().flat_map(|(gpus, count)| std::iter::repeat_n(*gpus, *count)).nth(rng.usize(..200)).unwrap();
    let length = (10.0 * 144_f64.powf(rng.f64())) as u32;
    let limit = MINUTE * (length + 2 * STEP + rng.u32(..=length));
    let spec = RunSpec {
        owner: format!("user{}", rng.u8(..20)),
        time_limit_ms: (rng.u8(..10) < 7).then_some(limit.as_millis() as u64),
        retries: 10,
        ..spec(8.0 * f64::from(gpus.min(8)), gpus.min(8).into(), gpus.div_ceil(8), Strategy::Pack)
    };
    (spec, Job { gpus, submitted: now, left: length, has_started: false })
}

#[test]
#[ignore = "it takes minutes"]
fn sound_gpus_are_busy_while_work_waits() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (seed, load) = (setting("SEED", 0), setting("LOAD", 95) as f64 / 100.0);
    let (mut world, mut rng) = (World::new(seed), fastrand::Rng::with_seed(seed));
    let nodes = [(); NODES].map(|()| world.add_node(96, 8, "a"));
    let mean_size = (0..100_000)
        .map(|_| arrival(&mut rng, 0).1)
        .map(|job| f64::from(job.gpus * job.left.next_multiple_of(STEP)))
        .sum::<f64>()
        / 1e5;
    let (mut jobs, mut broken) = (BTreeMap::<RunId, Job>::new(), BTreeMap::<NodeId, u32>::new());
    let (mut waits, mut while_work_waits, mut always) = (BTreeMap::<u32, Vec<u32>>::new(), Vec::new(), Vec::new());
    let mut next_arrival = 0.0;
    for now in (0..MONTH).step_by(STEP as usize) {
        // A poll first, since commands that may be retried are paused after so long without one.
        world.come_to_rest();
        world.end_processes(|process| (jobs[&process.run].left == 0).then_some(0));
        jobs.retain(|_, job| job.left > 0);
        broken.extract_if(.., |_, until| *until <= now).for_each(|(node, _)| world.break_gpus(node, &[]));
        if rng.u32(..BETWEEN_FAULTS) < STEP {
            let node = rng.choice(nodes).unwrap();
            world.break_gpus(node, &[rng.u32(..8)]);
            broken.insert(node, now + rng.u32(30..24 * 60));
        }
        while next_arrival <= f64::from(now) {
            let (spec, job) = arrival(&mut rng, now);
            jobs.insert(world.submit(spec), job);
            next_arrival -= (1.0 - rng.f64()).ln() * mean_size / (load * GPUS as f64);
        }
        world.come_to_rest();
        while !world.stopping().is_empty() {
            world.come_to_rest();
        }

        let processes = Vec::from_iter(world.nodes.values().flat_map(|node| node.processes.values()));
        let busy = processes.iter().map(|process| process.grant.gpus.len()).sum::<usize>() as f64
            / (GPUS - broken.len()) as f64;
        let running = BTreeSet::from_iter(processes.iter().map(|process| process.run));
        for job in jobs.iter_mut().filter(|(run, _)| running.contains(run)).map(|(_, job)| job) {
            if !std::mem::replace(&mut job.has_started, true) && job.submitted >= WARM_UP {
                waits.entry(job.gpus).or_default().push(now - job.submitted);
            }
            job.left = job.left.saturating_sub(STEP);
        }
        always.extend((now >= WARM_UP).then_some(busy));
        while_work_waits.extend((now >= WARM_UP && jobs.len() > running.len()).then_some(busy));
        // The review of reservations takes several short steps.
        world.gcs.pass(Duration::from_secs(31));
        (0..20).for_each(|_| world.gcs.pass(Duration::from_millis(5)));
        world.gcs.pass(MINUTE * STEP - Duration::from_millis(31_100));
    }

    jobs.values()
        .filter(|job| !job.has_started)
        .for_each(|job| waits.entry(job.gpus).or_default().push(MONTH - job.submitted));
    for (gpus, waits) in &mut waits {
        waits.sort();
        let [median, tail] = [50, 95].map(|percent| waits[(waits.len() - 1) * percent / 100]);
        let mean = waits.iter().sum::<u32>() as usize / waits.len();
        println!(
            "{} jobs of {gpus} GPUs waited {median} min in the median, {mean} in the mean, {tail} at p95",
            waits.len()
        );
    }
    let mean = |shares: &[f64]| 100.0 * shares.iter().sum::<f64>() / shares.len() as f64;
    println!("{:.1}% of sound GPUs were busy", mean(&always));
    println!(
        "{:.1}% in the {} hours in which work waited",
        mean(&while_work_waits),
        while_work_waits.len() * STEP as usize / 60
    );
    // Taking the emptiest node gives 89.
    assert!(mean(&while_work_waits) >= 92.0);
}
