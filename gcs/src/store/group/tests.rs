use muster_proto::store as record;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, StorageError};
use prost::Message;
use tempfile::TempDir;

use super::*;
use crate::store::embedded::Embedded;
use crate::store::{GROUP, KV};

struct OnDisk;

impl StoreBuilder<Types, Log, Replica, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, Replica), StorageError<Types>> {
        let directory = tempfile::tempdir().unwrap();
        let (replica, log) = open(directory.path()).unwrap();
        Ok((directory, log, replica))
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

fn entry(term: u64, index: u64, payload: EntryPayload<Piece, Members>) -> Entry {
    Entry { log_id: LogId { leader_id: LeaderId { term, node_id: 1 }, index }, payload }
}

#[tokio::test]
async fn a_batch_is_stored_whole_or_not_at_all() {
    use openraft::storage::RaftStateMachine;

    let directory = tempfile::tempdir().unwrap();
    let mut replica = Replica::open(directory.path()).unwrap();
    let [whole, [cut_short, _], [begun, ended]] = [halves(1, 0, "whole"), halves(1, 2, "cut"), halves(2, 4, "late")];
    let steps = [
        (Vec::from(whole), 1, vec!["whole"]),
        (vec![cut_short], 1, vec!["whole"]),
        (vec![entry(2, 3, EntryPayload::Blank), begun], 3, vec!["whole"]),
        (vec![ended], 5, vec!["late", "whole"]),
    ];
    for (entries, stored_index, keys) in steps {
        replica.apply(futures_util::stream::iter(entries.into_iter().map(|entry| Ok((entry, None))))).await.unwrap();
        let snapshot = replica.snapshot().unwrap();
        assert_eq!(snapshot.meta.last_log_id.index(), Some(stored_index));
        assert_eq!(Vec::from_iter((snapshot.snapshot)().unwrap().take(KV).into_keys()), keys);
        assert_eq!(Vec::from_iter(replica.table(KV).into_keys()), keys);
    }
    drop(replica);
    let (_, mut contents) = Embedded::open(directory.path()).unwrap();
    assert_eq!((contents.take(KV).len(), contents.take(GROUP).len()), (2, 1));
}
