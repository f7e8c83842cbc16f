//! The ring against a plain copy of everything that was written.

use futures_util::{StreamExt, TryStreamExt};
use muster_proto::v1::{OutputChunk, OutputCursor};
use tokio::io::AsyncWriteExt;

use super::*;

const LIMIT: u64 = 300_000;

fn key(lease: u64) -> OutputKey {
    OutputKey { lease, task: None }
}

fn random_bytes(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

/// Returns the offset at which the chunks start, having checked that they are `written` from there to its end.
fn check(chunks: &[OutputChunk], written: &[u8]) -> usize {
    let first = chunks.first().map_or(written.len(), |chunk| chunk.offset as usize);
    assert!(chunks.iter().flat_map(|chunk| &chunk.data).eq(&written[first..]), "the bytes from {first} differ");
    first
}

#[tokio::test]
async fn a_reader_gets_the_end_of_what_was_written_from_any_offset() {
    let directory = tempfile::tempdir().unwrap();
    let outputs = Outputs::open(directory.path(), LIMIT, u64::MAX).unwrap();
    let rng = &mut fastrand::Rng::with_seed(1);
    for lease in 0..30 {
        let length = rng.usize(..4 * LIMIT as usize);
        let written = random_bytes(rng, length);
        let (mut command, pipe) = tokio::io::duplex(rng.usize(1000..2 * CHUNK));
        let writing = async { command.write_all(&written).await.map(|()| drop(command)).unwrap() };
        tokio::join!(writing, outputs.create(key(lease), false).record(pipe, tokio::io::empty()));

        let from = rng.usize(..=length);
        let cursor = OutputCursor { stdout_offset: from as u64, ..OutputCursor::default() };
        let chunks: Vec<_> = outputs.get(key(lease)).unwrap().read(cursor).try_collect().await.unwrap();
        let oldest_promised = length.saturating_sub(LIMIT as usize - CHUNK);
        assert!((from..=from.max(oldest_promised)).contains(&check(&chunks, &written)));
        assert!(outputs.get(key(lease)).unwrap().bytes_on_disk() <= LIMIT + CHUNK as u64);

        let lines = rng.usize(..900);
        let cursor = OutputCursor { tail_lines: Some(lines as u32), ..OutputCursor::default() };
        let chunks: Vec<_> = outputs.get(key(lease)).unwrap().read(cursor).try_collect().await.unwrap();
        let tail = written.split_inclusive(|byte| *byte == b'\n').rev().take(lines).map(<[u8]>::len).sum::<usize>();
        assert!(length - tail < oldest_promised || check(&chunks, &written) == length - tail);
    }
}

#[tokio::test(start_paused = true)]
async fn a_submitter_misses_nothing_however_long_the_gcs_is_away_but_is_not_waited_for_for_ever() {
    let directory = tempfile::tempdir().unwrap();
    let outputs = Outputs::open(directory.path(), LIMIT, u64::MAX).unwrap();
    let written = random_bytes(&mut fastrand::Rng::with_seed(1), 5 * LIMIT as usize);
    let record = |lease| {
        tokio::spawn(outputs.create(key(lease), true).record(std::io::Cursor::new(written.clone()), tokio::io::empty()))
    };
    let read = |lease| {
        let cursor = OutputCursor { follow: true, attach: true, ..OutputCursor::default() };
        outputs.get(key(lease)).unwrap().read(cursor).map(Result::unwrap).collect::<Vec<_>>()
    };

    record(1);
    for _ in 0..100 {
        tokio::time::sleep(Duration::from_secs(5)).await;
        outputs.extend_holds();
    }
    assert_eq!(check(&read(1).await, &written), 0);

    record(2).await.unwrap();
    assert!(check(&read(2).await, &written) > 0);
}
