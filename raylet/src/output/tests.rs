//! What is kept, against a plain copy of everything that was written.

use futures_util::TryStreamExt;
use muster_proto::v1::{OutputChunk, OutputCursor};
use tokio::io::AsyncWriteExt;

use super::*;

const LIMIT: u64 = 300_000;

/// Writes in pieces of `piece` bytes, and returns once all has been recorded.
async fn record(recorder: Recorder, written: Vec<u8>, piece: usize) {
    let [(mut command, stdout), (_, stderr)] = [(); 2].map(|()| tokio::net::unix::pipe::pipe().unwrap());
    let log = recorder.log.clone();
    recorder.spawn(stdout, stderr);
    for piece in written.chunks(piece) {
        command.write_all(piece).await.unwrap();
    }
    drop(command);
    log.state.subscribe().wait_for(|state| state.is_complete).await.unwrap();
}

async fn read(outputs: &Outputs, lease: u64, cursor: OutputCursor) -> Vec<OutputChunk> {
    let log = match outputs.get(lease, None) {
        Some(log) => log,
        None => outputs.load(lease, None).await.unwrap(),
    };
    outputs.read(log, cursor).try_collect().await.unwrap()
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
async fn a_reader_gets_the_end_of_what_was_written_from_any_offset_whichever_raylets_recorded_it() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Outputs::open(&directory.path().join("output"), Some(LIMIT), None).unwrap();
    let rng = &mut fastrand::Rng::with_seed(1);
    for lease in 0..30 {
        let length = rng.usize(1..4 * LIMIT as usize);
        let written = random_bytes(rng, length);
        let (before, after) = written.split_at(rng.usize(1..=length));
        record(open().of_lease(lease).create(None, false), before.into(), rng.usize(1000..2 * CHUNK)).await;
        record(open().of_lease(lease).resume(None, false), after.into(), rng.usize(1000..2 * CHUNK)).await;

        let (outputs, from) = (open(), rng.usize(..=length));
        let chunks =
            read(&outputs, lease, OutputCursor { stdout_offset: from as u64, ..OutputCursor::default() }).await;
        let oldest_promised = length.saturating_sub(LIMIT as usize);
        assert!((from..=from.max(oldest_promised)).contains(&check(&chunks, &written)));
        assert!(outputs.archive.measure(lease) <= LIMIT + 3 * CHUNK as u64);

        let lines = rng.usize(..900);
        let chunks = read(&outputs, lease, OutputCursor { tail_lines: Some(lines as u32), ..Default::default() }).await;
        let tail = written.split_inclusive(|byte| *byte == b'\n').rev().take(lines).map(<[u8]>::len).sum::<usize>();
        assert!(length - tail <= oldest_promised || check(&chunks, &written) == length - tail);
    }
}

#[tokio::test]
async fn nothing_is_cut_until_the_whole_budget_is_used_and_then_the_oldest_goes_first() {
    let directory = tempfile::tempdir().unwrap();
    let outputs = Outputs::open(&directory.path().join("output"), None, Some(4 << 20)).unwrap();
    let written = random_bytes(&mut fastrand::Rng::with_seed(1), 3 << 19);
    for lease in 0..3 {
        record(outputs.of_lease(lease).create(None, false), written.clone(), CHUNK).await;
    }
    assert!(outputs.load(0, None).await.is_err());
    assert_eq!(check(&read(&outputs, 1, OutputCursor::default()).await, &written), 0);

    let flood = written.repeat(8);
    record(outputs.of_lease(3).create(None, false), flood.clone(), CHUNK).await;
    let kept = flood.len() - check(&read(&outputs, 3, OutputCursor::default()).await, &flood);
    assert!((2 << 20..=3 << 20).contains(&kept) && outputs.size().1 <= 4 << 20, "{kept}");
    assert_eq!(check(&read(&outputs, 2, OutputCursor::default()).await, &written), 0);
}

#[tokio::test(start_paused = true)]
async fn a_submitter_misses_nothing_however_long_the_gcs_is_away_but_is_not_waited_for_for_ever() {
    let directory = tempfile::tempdir().unwrap();
    let outputs = Outputs::open(&directory.path().join("output"), Some(LIMIT), None).unwrap();
    let written = random_bytes(&mut fastrand::Rng::with_seed(1), 5 * LIMIT as usize);
    let record = |lease| tokio::spawn(record(outputs.of_lease(lease).create(None, true), written.clone(), CHUNK));
    let attached = OutputCursor { follow: true, attach: true, ..OutputCursor::default() };

    record(1);
    for _ in 0..100 {
        tokio::time::sleep(Duration::from_secs(5)).await;
        outputs.extend_holds();
    }
    assert_eq!(check(&read(&outputs, 1, attached).await, &written), 0);

    record(2).await.unwrap();
    assert!(check(&read(&outputs, 2, attached).await, &written) > 0);
}
