use std::sync::mpsc;

use futures_util::FutureExt;

use super::*;
use crate::store::{Backend, KV, Receipt};

/// A store that answers each commit with what the test sends, and exports when the test lets it.
struct Scripted {
    answers: mpsc::Receiver<anyhow::Result<Receipt>>,
    export_gate: Option<mpsc::Receiver<()>>,
}

impl Backend for Scripted {
    fn commit(&mut self, _: &[Write]) -> anyhow::Result<Receipt> {
        self.answers.recv().unwrap_or(Ok(Receipt::default()))
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        let gate = self.export_gate.take().unwrap();
        Ok(Box::new(gate.into_iter().map(|()| Ok(Write::put(KV, "exported", "")))))
    }

    fn may_fail_over(&self) -> bool {
        true
    }
}

fn scripted() -> (Journal, mpsc::SyncSender<anyhow::Result<Receipt>>) {
    let (answer, answers) = mpsc::sync_channel(0);
    (Journal::start(Box::new(Scripted { answers, export_gate: None }), "scripted".into()).unwrap(), answer)
}

fn submit(journal: &Journal, keys: &[&'static str]) -> oneshot::Receiver<()> {
    let (done, durable) = oneshot::channel();
    journal.submit(keys.iter().map(|key| Write::put(KV, *key, "value")).collect(), move || _ = done.send(()));
    durable
}

#[test]
fn what_follows_a_submission_runs_in_order_and_only_once_all_before_it_is_stored() {
    let journal = Journal::without_writer();
    let (tell, told) = mpsc::channel();
    let submit = |name: &'static str, has_writes: bool| {
        let tell = tell.clone();
        journal.submit(Vec::from_iter(has_writes.then(|| Write::put(KV, name, ""))), move || tell.send(name).unwrap());
    };
    submit("idle", false);
    submit("first", true);
    submit("second", false);
    assert_eq!(Vec::from_iter(told.try_iter()), ["idle"]);

    let batch = journal.next_batch(usize::MAX);
    submit("during the commit", false);
    assert_eq!(told.try_iter().count(), 0);
    batch.finish();
    assert_eq!(Vec::from_iter(told.try_iter()), ["first", "second"]);
    journal.next_batch(usize::MAX).finish();
    assert_eq!(Vec::from_iter(told.try_iter()), ["during the commit"]);
}

#[tokio::test]
async fn a_flush_waits_for_what_came_before_it_and_leaves_nothing_behind() {
    let journal = Journal::without_writer();
    submit(&journal, &["before"]);
    for _ in 0..100 {
        assert!(journal.flush().now_or_never().is_none());
    }
    assert_eq!(journal.budgets().map(|budget| budget.entries), [1, 0]);

    let mut flush = Box::pin(journal.flush());
    assert!((&mut flush).now_or_never().is_none());
    submit(&journal, &["after"]);
    journal.next_batch(1).finish();
    flush.await.unwrap();
}

#[tokio::test]
async fn a_write_that_is_fenced_before_its_caller_waits_is_refused() {
    struct TakenOver;

    impl Backend for TakenOver {
        fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt> {
            if writes.is_empty() { Ok(Receipt::default()) } else { Err(Fenced.into()) }
        }

        fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
            Err(Fenced.into())
        }
    }

    let journal = Journal::start(Box::new(TakenOver), "taken".into()).unwrap();
    let durable = submit(&journal, &["key"]);
    journal.fenced().await;
    let refusal = journal.wait(durable).await.unwrap_err();
    assert!(rpc::is_failover(&refusal), "{refusal}");
}

#[tokio::test]
async fn without_the_lease_nothing_is_told_until_it_is_renewed() {
    let (journal, answer) = scripted();
    let ended = || Ok(Receipt { leader_lease_ends: Time::now(), ..Receipt::default() });
    let mut told = [submit(&journal, &[]), submit(&journal, &["key"])];
    for _ in 0..3 {
        answer.send(ended()).unwrap();
    }
    assert!(told.iter_mut().all(|told| told.try_recv().is_err()));
    assert!(journal.confirm_leader_lease(false).await.is_err());

    drop(answer);
    for told in told {
        journal.wait(told).await.unwrap();
    }
    journal.confirm_leader_lease(false).await.unwrap();
}

#[tokio::test]
async fn commits_go_on_while_an_export_is_read() {
    let (finish_export, gate) = mpsc::channel();
    let store = Scripted { answers: mpsc::channel().1, export_gate: Some(gate) };
    let journal = Journal::start(Box::new(store), "scripted".into()).unwrap();
    let writes = async {
        for _ in 0..3 {
            journal.wait(submit(&journal, &["key"])).await.unwrap();
        }
        finish_export.send(()).unwrap();
        drop(finish_export);
    };
    let rows = journal.export().await.unwrap();
    let (exported, ()) = tokio::join!(tokio::task::spawn_blocking(|| rows.count()), writes);
    assert_eq!(exported.unwrap(), 1);
}
