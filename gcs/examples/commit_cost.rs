//! What the log in front of redb buys: the same journal and KV, on the embedded store and on redb alone.
//!
//!     cargo run --release -p muster-gcs --example commit_cost [DIRECTORY]

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use muster_gcs::store::events::Events;
use muster_gcs::store::kv::{Key, Kv};
use muster_gcs::store::{Backend, Journal, KV, Location, RUN_ENV, Receipt, Snapshot, Write};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

const ROUNDS: usize = 3;
const DURATION: Duration = Duration::from_secs(2);
/// Put first, so that the tree has some depth.
const KEYS: u32 = 100_000;

/// One durable transaction for each batch, with the embedded store's size of cache.
struct RedbAlone(redb::Database);

impl Backend for RedbAlone {
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt> {
        if !writes.is_empty() {
            let transaction = self.0.begin_write()?;
            let mut table = transaction.open_table(redb::TableDefinition::<&[u8], &[u8]>::new(KV))?;
            for Write { key, value, .. } in writes {
                table.insert(&key[..], value.as_deref().unwrap_or_default())?;
            }
            drop(table);
            transaction.commit()?;
        }
        Ok(Receipt::default())
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        bail!("this store is only written to")
    }
}

#[derive(Clone, Copy, Debug)]
enum Case {
    RedbAlone,
    LogAndRedb,
    /// Each write is a run's variables, encrypted, and replaces others whose key must be overwritten.
    LogAndRedbWithSecrets,
}

async fn open(case: Case, directory: &Path) -> anyhow::Result<Journal> {
    let journal = match case {
        Case::RedbAlone => {
            let database = redb::Builder::new().set_cache_size(4 << 20).create(directory.join("alone.redb"))?;
            Journal::start(Box::new(RedbAlone(database)), "redb".into())?
        }
        _ => Location::Embedded(directory.into()).open(directory, |_| Ok(()))?.0,
    };
    let table = if matches!(case, Case::LogAndRedbWithSecrets) { RUN_ENV } else { KV };
    journal.submit(Vec::from_iter((0..KEYS).map(|key| Write::put(table, key.to_string(), vec![0; 64]))), || ());
    journal.flush().await?;
    Ok(journal)
}

/// Returns how long each write took.
async fn write_for_a_while(case: Case, journal: Journal, kv: Kv) -> anyhow::Result<Vec<Duration>> {
    let (start, mut latencies) = (Instant::now(), Vec::new());
    while start.elapsed() < DURATION {
        let (began, key) = (Instant::now(), fastrand::u32(..KEYS).to_string());
        if let Case::LogAndRedbWithSecrets = case {
            let (done, durable) = oneshot::channel();
            journal.submit(vec![Write::put(RUN_ENV, key, vec![1; 64])], || _ = done.send(()));
            durable.await?;
        } else {
            let _ = kv.put(Key::fixed("", &key), vec![1; 64].into(), true).await?;
        }
        latencies.push(began.elapsed());
    }
    Ok(latencies)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let parent = std::env::args_os().nth(1).map_or_else(std::env::temp_dir, PathBuf::from);
    for writers in [1, 64] {
        for case in [[Case::RedbAlone, Case::LogAndRedb, Case::LogAndRedbWithSecrets]; ROUNDS].concat() {
            let directory = tempfile::tempdir_in(&parent)?;
            let journal = open(case, directory.path()).await?;
            let kv = Kv::new(Default::default(), usize::MAX, journal.clone(), Arc::new(Events::new(0)));
            let tasks = JoinSet::from_iter((0..writers).map(|_| write_for_a_while(case, journal.clone(), kv.clone())));
            let mut latencies = tasks.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
            journal.close().await;

            latencies.sort();
            let rate = latencies.len() as f64 / DURATION.as_secs_f64();
            let [median, p99, most] = [50, 99, 100].map(|percent| latencies[(latencies.len() - 1) * percent / 100]);
            println!(
                "{writers} writers, {case:?}: {rate:.0} puts/s, median {median:.2?}, p99 {p99:.2?}, most {most:.2?}"
            );
        }
    }
    Ok(())
}
