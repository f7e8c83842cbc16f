//! The file that `muster store export` writes and `muster store import` reads; docs/storage.md gives its format.

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes};
use muster_proto::store::backup_entry::Entry;
use muster_proto::store::{BackupEntry, Row};
use prost::Message;
use ring::digest::{self, SHA256};

use super::{Contents, Write, format};

const SIGNATURE: &[u8] = b"MUSTER-BACKUP-1\n";

/// The file, in pieces.
pub fn encode(contents: Contents) -> impl Iterator<Item = Bytes> {
    let delimited = |entry| Bytes::from(BackupEntry { entry: Some(entry) }.encode_length_delimited_to_vec());
    let rows = contents.into_writes().map(move |Write { table, key, value }| {
        delimited(Entry::Row(Row { table: table.into_owned(), key, value: value.unwrap_or_default() }))
    });
    let mut pieces = std::iter::once(Bytes::from_static(SIGNATURE)).chain(rows);
    let mut digest = Some(digest::Context::new(&SHA256));
    std::iter::from_fn(move || {
        let Some(piece) = pieces.next() else {
            let sum = digest.take().map(|digest| Bytes::copy_from_slice(digest.finish().as_ref()));
            return sum.map(Entry::Digest).map(delimited);
        };
        if let Some(digest) = &mut digest {
            digest.update(&piece);
        }
        Some(piece)
    })
}

/// Returns what it holds, in this release's format.
pub fn decode(file: Bytes) -> anyhow::Result<Contents> {
    ensure!(file.starts_with(SIGNATURE), "it is not a backup made by this release's `muster store export`");
    let mut rest = file.slice(SIGNATURE.len()..);
    let mut contents = Contents::default();
    loop {
        let read = &file[..file.len() - rest.len()];
        match BackupEntry::decode_length_delimited(&mut rest).ok().context("it is cut short or damaged")?.entry {
            Some(Entry::Row(Row { table, key, value })) => {
                contents.apply(Write { table: table.into(), key, value: Some(value) });
            }
            Some(Entry::Digest(sum)) if sum == digest::digest(&SHA256, read).as_ref() && !rest.has_remaining() => break,
            _ => bail!("it is damaged: its checksum does not match"),
        }
    }
    format::upgrade(&mut contents)?;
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
        format::upgrade(&mut contents).unwrap();
        let file = Vec::from_iter(encode(contents.clone())).concat();
        assert_eq!(decode(file.clone().into()).unwrap(), contents);
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert!(decode(flipped.into()).is_err(), "a flipped bit in byte {at}");
            assert!(decode(file[..at].to_vec().into()).is_err(), "a cut at byte {at}");
        }
    }
}
