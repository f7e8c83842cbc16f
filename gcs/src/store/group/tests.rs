use bytes::Bytes;
use muster_proto::store as record;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, LogIdOptionExt, StorageError};
use prost::Message;
use tempfile::TempDir;

use super::log::Log;
use super::member::open_directory;
use super::member_store::MemberStore;
use super::types::*;
use crate::store::embedded::Embedded;
use crate::store::{Contents, GROUP, KV, Write};

struct OnDisk;

impl StoreBuilder<Types, Log, MemberStore, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, MemberStore), StorageError<Types>> {
        let directory = tempfile::tempdir().unwrap();
        let (store, log) = open_directory(directory.path()).unwrap();
        Ok((directory, log, store))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

/// A batch that puts `key`, in two entries from `index` on.
fn halves(term: u64, index: u64, key: &'static str) -> [Entry; 2] {
    let batch = Bytes::from(Write::batch_of(&[Write::put(KV, key, "value")]).encode_to_vec());
    [(index, 0..3), (index + 1, 3..batch.len())].map(|(index, part)| {
        let (offset, batch_bytes) = (part.start as u64, batch.len() as u64);
        let piece = record::Piece { offset, batch_bytes, data: batch.slice(part), is_secret: false };
        entry(term, index, EntryPayload::Normal(Piece(piece)))
    })
}

fn entry(term: u64, index: u64, payload: EntryPayload<Piece, GroupMembers>) -> Entry {
    Entry { log_id: LogId { leader_id: LeaderId { term, node_id: 1 }, index }, payload }
}

#[tokio::test]
async fn a_batch_is_stored_whole_or_not_at_all() {
    use openraft::storage::RaftStateMachine;

    let directory = tempfile::tempdir().unwrap();
    let mut store = MemberStore::open(directory.path()).unwrap();
    let [whole, [cut_short, _], [begun, ended]] = [halves(1, 0, "whole"), halves(1, 2, "cut"), halves(2, 4, "late")];
    let steps = [
        (Vec::from(whole), 1, vec!["whole"]),
        (vec![cut_short], 1, vec!["whole"]),
        (vec![entry(2, 3, EntryPayload::Blank), begun], 3, vec!["whole"]),
        (vec![ended], 5, vec!["late", "whole"]),
    ];
    for (entries, stored_index, keys) in steps {
        store.apply(futures_util::stream::iter(entries.into_iter().map(|entry| Ok((entry, None))))).await.unwrap();
        let snapshot = store.snapshot().unwrap();
        assert_eq!(snapshot.meta.last_log_id.index(), Some(stored_index));
        assert_eq!(Vec::from_iter(Contents::read(snapshot.snapshot).unwrap().take(KV).into_keys()), keys);
        assert_eq!(Vec::from_iter(store.table(KV).into_keys()), keys);
    }
    drop(store);
    let (_, mut contents) = Embedded::open(directory.path()).unwrap();
    assert_eq!((contents.take(KV).len(), contents.take(GROUP).len()), (2, 1));
}

#[tokio::test]
async fn a_large_batch_is_applied_off_rafts_thread() {
    use futures_util::FutureExt;
    use openraft::storage::RaftStateMachine;

    let directory = tempfile::tempdir().unwrap();
    let store = MemberStore::open(directory.path()).unwrap();
    let writes = Vec::from_iter((0..50_000).map(|number| Write::put(KV, number.to_string(), "value")));
    let data = Bytes::from(Write::batch_of(&writes).encode_to_vec());
    let piece = Piece(record::Piece { offset: 0, batch_bytes: data.len() as u64, data, is_secret: false });
    let mut applier = store.clone();
    let entries = futures_util::stream::iter([Ok((entry(1, 0, EntryPayload::Normal(piece)), None))]);
    let mut applying = std::pin::pin!(applier.apply(entries));
    assert!(applying.as_mut().now_or_never().is_none());
    applying.await.unwrap();
    assert_eq!(store.table(KV).len(), writes.len());
    assert_eq!(Contents::read(store.snapshot().unwrap().snapshot).unwrap().take(KV), store.table(KV));
}
