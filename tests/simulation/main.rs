//! The real state machines, on a fake clock, a fake disk and a fake network: first in told stories, then under
//! seeded faults. `SEEDS=10000` runs more seeds, and `SEED=n` repeats one.

mod gcs;
mod ray;
mod runs;

/// Runs `scenario` for each seed, and names the seed that fails.
fn for_each_seed(scenario: impl Fn(u64)) {
    struct Blame(u64);
    impl Drop for Blame {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("repeat this failure with SEED={}", self.0);
            }
        }
    }
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a number"));
    for seed in setting("SEED").map_or(0..setting("SEEDS").unwrap_or(100), |seed| seed..seed + 1) {
        let _blame = Blame(seed);
        scenario(seed);
    }
}

/// Takes a random element out.
fn pluck<T>(items: &mut Vec<T>, rng: &mut fastrand::Rng) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.usize(..items.len())))
}
