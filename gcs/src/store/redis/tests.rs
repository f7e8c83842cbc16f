//! Against a real `redis-server`, which each test starts on loopback.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::anyhow;
use muster_common::tls::RedisTls;
use muster_common::{Address, Time};
use redis::FromRedisValue;
use tempfile::TempDir;

use super::location::Connection;
use super::{Redis, RedisLocation, Standby};
use crate::store::{
    Backend, Contents, Fenced, Format, JOB_COUNTER, KV, META, TOKENS, TOKENS_VERSION_KEY, Table, Write,
};

const PATIENCE: Duration = Duration::from_secs(30);
const HISTORY: Table = "MUSTER_HISTORY_RUN";

struct Server {
    process: Child,
    location: RedisLocation,
    directory: TempDir,
}

impl Server {
    fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        let process = command.current_dir(&directory).stdout(Stdio::null()).spawn().expect("redis-server is installed");
        let location = RedisLocation::parse(&format!("redis://127.0.0.1:{port}"), "test", RedisTls::default()).unwrap();
        location.wait_until_up(PATIENCE);
        Self { process, location, directory }
    }

    fn ask<T: FromRedisValue>(&self, words: &[&str]) -> T {
        Connection::to(self.location.clone()).run(0, |redis| redis::Cmd::new().arg(words).query(redis)).unwrap()
    }

    fn take_over(&self) -> (Redis, Contents) {
        Redis::take_over(&self.location, self.directory.path(), |_| Ok(())).unwrap()
    }

    fn stand_by(&self) -> Arc<Standby> {
        Standby::start(&self.location, Address::new("standby", 1).unwrap(), self.directory.path(), |_| Ok(())).unwrap()
    }

    fn rows(&self) -> Vec<Write> {
        Redis::connect(&self.location).unwrap().0.load().unwrap().into_writes().collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn put(key: &'static str) -> [Write; 1] {
    [Write::put(KV, key, "value")]
}

#[test]
fn the_next_gcs_reads_every_write_and_a_snapshot_is_of_one_moment() {
    let server = Server::start();
    let mut random = fastrand::Rng::with_seed(1);
    let mut expected = Contents::from_iter([Format::NEWEST.mark()]);
    for round in 0..5 {
        let (mut store, contents) = server.take_over();
        assert!(contents.into_writes().eq(expected.clone().into_writes()), "round {round}");
        let (snapshot, before) = (store.snapshot().unwrap(), expected.clone());
        // More rows than one command takes, with keys that are not text.
        let write = |_| match (random.choice([KV, HISTORY]).unwrap(), random.u16(..4000).to_be_bytes().to_vec()) {
            (table, key) if random.u8(..3) == 0 => Write::delete(table, key),
            (table, key) => Write::put(table, key, vec![round; random.usize(..3)]),
        };
        let writes = Vec::from_iter((0..6000).map(write).chain([Write::put(JOB_COUNTER, "", round.to_string())]));
        store.commit(&writes).unwrap();
        writes.into_iter().for_each(|write| expected.apply(write));
        assert!(snapshot.map(Result::unwrap).eq(before.into_writes()), "the snapshot of round {round}");
        store.release();
    }
}

#[test]
fn a_successor_waits_out_the_leader_lease_and_then_the_leader_is_fenced() {
    let server = Server::start();
    let (mut first, _) = server.take_over();
    let receipt = first.commit(&put("first")).unwrap();
    let (mut second, contents) = server.take_over();
    assert!(Time::now() >= receipt.leader_lease_ends && contents.get(KV, "first").is_some());

    for batch in [&put("late")[..], &[]] {
        assert!(first.commit(batch).is_err_and(|error| error.is::<Fenced>()));
    }
    second.commit(&put("second")).unwrap();
    assert_eq!(server.ask::<Vec<String>>(&["HKEYS", "RAYtest@KV"]), ["first", "second"]);
}

#[test]
fn a_standby_starts_though_its_copy_of_a_busy_store_is_of_no_one_moment() {
    let server = Server::start();
    let (mut leader, _) = server.take_over();
    let (torn_copies, address) = (AtomicUsize::new(0), Address::new("standby", 1).unwrap());
    let rehearse = |copy: Contents| {
        let is_torn = copy.get(KV, "count") != copy.get(HISTORY, "count");
        torn_copies.fetch_add(is_torn.into(), Relaxed);
        if is_torn { Err(anyhow!("it is damaged")) } else { Ok(()) }
    };
    std::thread::scope(|scope| {
        let starting = scope.spawn(|| {
            while torn_copies.load(Relaxed) < 10 {
                Standby::start(&server.location, address.clone(), server.directory.path(), rehearse).unwrap();
            }
        });
        for count in (0..).take_while(|_| !starting.is_finished()) {
            leader.commit(&[KV, HISTORY].map(|table| Write::put(table, "count", count.to_string()))).unwrap();
        }
    });
}

#[test]
fn a_gcs_whose_rehearsal_fails_fences_nobody() {
    let server = Server::start();
    let (mut first, _) = server.take_over();
    assert!(Redis::take_over(&server.location, server.directory.path(), |_| Err(anyhow!("it cannot start"))).is_err());
    first.commit(&put("key")).unwrap();
}

#[test]
fn a_redis_that_has_lost_anything_acknowledges_nothing_and_is_filled_again() {
    let losses: [&[&str]; 4] = [
        &["FLUSHALL"],
        &["HDEL", "RAYtest@KV", "kept"],
        &["SET", "RAYtest@KV", "not a hash"],
        &["HINCRBY", "RAYtest@MusterWriter", "applied", "-1"],
    ];
    for loss in losses {
        let server = Server::start();
        let (mut store, _) = server.take_over();
        store.commit(&put("kept")).unwrap();
        let acknowledged = server.rows();
        server.ask::<()>(loss);
        assert!(store.commit(&put("new")).is_err_and(|error| error.to_string().contains("filled again")), "{loss:?}");
        assert_eq!(server.rows(), acknowledged, "{loss:?}");
    }
}

#[test]
fn a_full_redis_still_stores_what_has_been_decided_and_says_that_it_is_full() {
    let server = Server::start();
    let (mut store, _) = server.take_over();
    assert!(!store.commit(&put("before")).unwrap().is_full);
    server.ask::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    assert!(store.commit(&put("decided")).unwrap().is_full);
    assert!(server.ask::<bool>(&["HEXISTS", "RAYtest@KV", "decided"]));
}

#[test]
fn an_import_needs_an_empty_namespace_and_leaves_others_alone() {
    let server = Server::start();
    server.ask::<()>(&["HSET", "RAYtest@other@KV", "key", "of another cluster"]);
    assert!(Redis::import_if_empty(&server.location, Contents::from_iter(put("first"))).unwrap());
    assert!(!Redis::import_if_empty(&server.location, Contents::from_iter(put("second"))).unwrap());
    assert_eq!(server.rows(), put("first"));
    assert!(server.ask::<bool>(&["EXISTS", "RAYtest@other@KV"]));
}

#[tokio::test]
async fn a_standby_that_has_caught_up_knows_the_tokens_and_hands_them_out_once() {
    let server = Server::start();
    let (mut leader, _) = server.take_over();
    let standby = server.stand_by();
    assert_eq!(standby.take_changed_tokens().unwrap().len(), 0);
    leader.commit(&[Write::put(TOKENS, "digest", "record"), Write::put(META, TOKENS_VERSION_KEY, "1")]).unwrap();
    standby.catch_up().await;
    assert_eq!(standby.take_changed_tokens().unwrap().len(), 1);
    standby.catch_up().await;
    assert_eq!(standby.take_changed_tokens(), None);
}

#[tokio::test]
async fn on_an_older_format_a_standby_leaves_the_store_to_an_older_release_first() {
    let server = Server::start();
    let (mut leader, _) = server.take_over();
    leader.commit(&[Format::V2.mark()]).unwrap();
    let standby = server.stand_by();
    leader.release();
    // An older standby looks as often as this one does.
    for _ in 0..3 {
        standby.catch_up().await;
    }
    let (mut older, seen) = Redis::connect(&server.location).unwrap();
    assert!(!seen.may_be_alive());
    let Redis { connection, layout, term, .. } = &mut older;
    assert!(connection.run(0, |redis| term.succeed(redis, layout, &seen)).unwrap());

    older.release();
    let (_, journal, _) = tokio::time::timeout(PATIENCE, standby.win()).await.unwrap().unwrap();
    assert_eq!(journal.format(), Format::V2);
    journal.close().await;
}
