//! The file that `muster store export` writes and `muster store import` reads.
//! docs/development/store-layout.md gives its format.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::{Stream, stream};
use muster_proto::store::backup_entry::Entry;
use muster_proto::store::{BackupEntry, Row};
use prost::Message;
use ring::digest::{self, SHA256};
use tokio::sync::mpsc;

use super::{Contents, Format, Snapshot, Write};
use crate::budget::MIB;

const SIGNATURE: &[u8] = b"MUSTER-BACKUP-1\n";
const PIECE_BYTES: usize = MIB;
/// While a snapshot is open, the database can use none of its freed pages again.
const READER_PATIENCE: Duration = Duration::from_secs(60);

/// Gives the file to `output` in pieces, and holds no more than a piece and a row. It blocks.
pub(super) fn write(
    rows: impl Iterator<Item = anyhow::Result<Write>>,
    mut output: impl FnMut(Bytes) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // One buffer serves throughout, since the allocator holds on to large ones for a while.
    let (mut unsent, mut digest) = (SIGNATURE.to_vec(), digest::Context::new(&SHA256));
    let mut send = |bytes: &[u8]| bytes.chunks(PIECE_BYTES).try_for_each(|piece| output(Bytes::copy_from_slice(piece)));
    for row in rows {
        let Write { table, key, value } = row?;
        let row = Entry::Row(Row { table: table.into_owned(), key, value: value.unwrap_or_default() });
        BackupEntry { entry: Some(row) }.encode_length_delimited(&mut unsent)?;
        if unsent.len() >= PIECE_BYTES {
            digest.update(&unsent);
            send(&unsent)?;
            unsent.clear();
        }
    }
    digest.update(&unsent);
    let digest = Entry::Digest(Bytes::copy_from_slice(digest.finish().as_ref()));
    BackupEntry { entry: Some(digest) }.encode_length_delimited(&mut unsent)?;
    send(&unsent)
}

/// The file in pieces, which are made on another thread, just ahead of the reader.
pub fn stream(rows: Snapshot) -> impl Stream<Item = anyhow::Result<Bytes>> {
    let (sender, pieces) = mpsc::channel(2);
    let runtime = tokio::runtime::Handle::current();
    let send = move |piece| runtime.block_on(sender.send_timeout(piece, READER_PATIENCE)).context("nobody reads it");
    let writing = tokio::task::spawn_blocking(move || write(rows, send));
    stream::try_unfold((pieces, writing), async |(mut pieces, writing)| match pieces.recv().await {
        Some(piece) => Ok(Some((piece, (pieces, writing)))),
        None => writing.await?.map(|()| None),
    })
}

/// Returns what it holds, in the format that it was made in. Fails if this release cannot read that.
pub fn decode(file: Bytes) -> anyhow::Result<Contents> {
    ensure!(file.starts_with(SIGNATURE), "it is not a backup made by this release's `muster store export`");
    let mut rest = file.slice(SIGNATURE.len()..);
    let mut contents = Contents::default();
    loop {
        let read = &file[..file.len() - rest.len()];
        match BackupEntry::decode_length_delimited(&mut rest).ok().context("it is cut short or damaged")?.entry {
            Some(Entry::Row(Row { table, key, value })) => {
                // Copied, or one row that is kept would keep the whole file in memory.
                let [key, value] = [key, value].map(|bytes| Bytes::copy_from_slice(&bytes));
                contents.apply(Write { table: table.into(), key, value: Some(value) });
            }
            Some(Entry::Digest(sum)) if sum == digest::digest(&SHA256, read).as_ref() && !rest.has_remaining() => break,
            _ => bail!("it is damaged: its checksum does not match"),
        }
    }
    Format::of(&contents)?;
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::KV;

    #[test]
    fn a_backup_reads_back_whole_or_not_at_all() {
        let mut contents = Contents::default();
        contents.apply(Write::put(KV, "", ""));
        contents.apply(Write::put(KV, "model", "v1"));
        contents.apply(Format::V2.mark());
        let mut file = Vec::new();
        write(contents.clone().into_writes().map(Ok), |piece| Ok(std::io::Write::write_all(&mut file, &piece)?))
            .unwrap();
        assert_eq!(decode(file.clone().into()).unwrap(), contents);
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert!(decode(flipped.into()).is_err(), "a flipped bit in byte {at}");
            assert!(decode(file[..at].to_vec().into()).is_err(), "a cut at byte {at}");
        }
    }
}
