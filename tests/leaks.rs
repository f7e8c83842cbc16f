//! Three ways in which long-running systems leak, each held against the sizes of tables and against live bytes.

use std::alloc::System;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};
use muster_gcs::budget::MIB;
use muster_gcs::machine::{Driver, Host, Machine};
use muster_gcs::nodes::poller::{Action, Failure, Limits, Outcome, Policy, Purpose, Rule, Schedule};
use muster_gcs::nodes::reports::{Report, Reports};
use muster_gcs::runs::{Catalog, Config, Retention, Runs, Spec};
use muster_gcs::store::events::Events;
use muster_gcs::store::kv::{Key, Kv};
use muster_gcs::store::{Backend, Contents, Journal, RUNS, Receipt, Snapshot, Write};
use muster_proto::v1::RunSpec;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::task::JoinSet;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The allocator counts for the whole process, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

fn live_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

#[test]
fn runs_that_miss_their_deadline_leave_nothing_but_history() {
    let _turn = TURN.lock();
    let runs = Runs::new(Config {
        epoch: 1,
        overtake_for: Duration::from_secs(1),
        half_life: Duration::from_hours(24),
        patience: muster_gcs::runs::Patience { lost_after: Duration::ZERO, least: Duration::ZERO },
        max_unfinished: 2000,
        max_finished: 1000,
        seed: 1,
    });
    let now = Arc::new(Mutex::new(Time::default()));
    let (journal, clock) = (Journal::without_writer(), now.clone());
    let host = Host::new(journal.clone(), Arc::new(Events::new(0)), 1, move || *clock.lock().unwrap());
    let driver = Driver::new(host, runs, drop);
    let mut disk = Contents::default();
    let mut commit = || {
        let batch = journal.next_batch(usize::MAX);
        batch.writes.iter().for_each(|write| disk.apply(write.clone()));
        batch.finish();
    };
    let retention = Retention { keep_for: Duration::ZERO, min_runs: 1000, max_runs: 3000, max_bytes: u64::MAX };
    let mut levels = Vec::new();
    for thousand in 0..100 {
        for index in 0..1000 {
            // No two of the same shape, so that the queue is put to the test too.
            let resources = [("CPU".into(), f64::from(1 + 1000 * thousand + index))].into();
            let spec = RunSpec { command: vec!["work".into()], resources, deadline_ms: Some(10), ..RunSpec::default() };
            driver.on_event(|runs, turn| runs.submit(RunId::random(), Spec::parse(spec).unwrap(), turn)).unwrap();
        }
        *now.lock().unwrap() += Duration::from_secs(2);
        while driver.latest().next_time() <= *now.lock().unwrap() {
            driver.on_event(Runs::on_time);
        }
        commit();
        while let Some(expired) = Catalog::new(driver.stored(), &journal).expired(retention, Time::NEVER).unwrap() {
            driver.on_event(|runs, turn| runs.forget(expired, turn));
            commit();
        }
        levels.push(live_bytes());
    }
    driver.check_invariants();
    let runs = driver.latest();
    assert_eq!(
        (driver.stored().runs.rows.budgets().map(|table| table.entries), disk.take(RUNS).len(), runs.next_time()),
        ([0, 1000], 1000, Time::NEVER)
    );
    // By then the history of events is full.
    assert!(levels[99] < levels[29] + (256 << 10), "live bytes grew from {} to {}", levels[29], levels[99]);
}

/// A disk that commits one batch for each permit.
struct GatedDisk(mpsc::Receiver<()>);

impl Backend for GatedDisk {
    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        Ok(Box::new(std::iter::empty()))
    }

    /// Once the permits' sender is gone, the gate stands open.
    fn commit(&mut self, _: &[Write]) -> anyhow::Result<Receipt> {
        let _ = self.0.recv();
        Ok(Receipt::default())
    }
}

#[test]
fn a_writer_far_faster_than_the_store_waits_or_is_refused() {
    let _turn = TURN.lock();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (gate, permits) = mpsc::channel();
        let journal = Journal::start(Box::new(GatedDisk(permits)), "gated".into()).unwrap();
        let kv = Kv::new(Default::default(), usize::MAX, journal.clone(), Arc::new(Events::new(0)));
        let key = || Key::fixed("test", "key");
        let before = live_bytes();
        let mut puts = JoinSet::new();
        for _ in 0..2000 {
            let kv = kv.clone();
            puts.spawn(async move { kv.put(key(), vec![0; MIB].into(), true).await.is_ok() });
            tokio::task::yield_now().await;
        }
        let [queued, waiting] = journal.budgets().map(|table| table.bytes / MIB);
        assert!((32..=33).contains(&queued) && waiting <= 65, "{queued} MiB queued, {waiting} waiting");
        assert!(
            live_bytes() - before < 110 * MIB,
            "2,000 MiB were offered, and {} are held",
            (live_bytes() - before) / MIB
        );
        assert_eq!(kv.get(&key()), None, "a write that is not stored can be read");

        drop(gate);
        let acknowledged = puts.join_all().await.into_iter().filter(|is_stored| *is_stored).count();
        assert_eq!(acknowledged, queued + waiting);
        journal.close().await;
        assert_eq!(journal.budgets().map(|table| (table.entries, table.bytes)), [(0, 0); 2]);
        assert!(live_bytes() - before < 2 * MIB);
    });
}

#[test]
fn a_million_polls_with_time_outs_among_them_return_what_they_take() {
    let _turn = TURN.lock();
    let mut now = Time::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let reports = Reports::default();
    let mut schedule =
        Schedule::new(Limits { per_node: 2, fleet: 100, latency_objective: Duration::from_millis(10) }, now, 1);
    let period = Duration::from_millis(10);
    let policy = Policy {
        first_delay: Duration::ZERO,
        period,
        idle_period: period,
        deadline: period,
        rule: Rule::Silence(Duration::from_secs(10)),
    };
    for node in [(); 200].map(|()| NodeId::random()) {
        schedule.add((node, Purpose::Liveness), policy, now);
        reports.open(node, Arc::default());
    }
    let mut polls = 0;
    let mut early = None;
    while polls < 1_000_000 {
        now += period;
        schedule.on_service_lag(Duration::ZERO, now);
        while let Some(Action::Start { attempt, target: (node, _), .. }) = schedule.next_action(now) {
            polls += 1;
            let outcome = match rng.u8(..20) {
                0 => Outcome::Failed(Failure { is_gone: false, error: "timed out".into() }),
                _ => reports
                    .offer(&node, &Arc::new(Report { version: polls, ..Report::default() }))
                    .map(|_| Outcome::Changed)
                    .unwrap(),
            };
            assert_eq!(schedule.on_outcome(attempt, outcome, now), None);
        }
        early = early.or((polls > 100_000).then(live_bytes));
    }
    schedule.check_invariants();
    assert_eq!(schedule.in_flight(), 0);
    assert!(live_bytes() < early.unwrap() + (16 << 10), "live bytes grew from {early:?} to {}", live_bytes());
}
