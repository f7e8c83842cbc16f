//! Makes a deleted secret unreadable. Copies of a row linger in the log and in the database's free pages, so each row
//! of [`RUN_ENV`] is encrypted under a key of its own, which is overwritten in place when the row goes.
//!
//! The file is an array of random keys, and a row names its slot. Two orders keep a crash harmless:
//! - A key is on disk before any row that uses it. Keys are synced ahead of need, so a commit rarely waits for this.
//! - A key is overwritten only once its row's deletion is durable, and at every start for any that no row uses.

use std::collections::{HashMap, HashSet};
use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, anyhow};
use bytes::{Buf, BufMut, Bytes};
use muster_common::files;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

use super::syncs::Syncs;
use crate::store::{Contents, RUN_ENV, Write};

const KEY_BYTES: usize = 32;
/// How many keys are made ready by one sync, at least.
const SPARE_KEYS: usize = 1024;

const KEY_MISSING: &str = "store.keys lacks the key to a run's variables";

type Slot = u32;

/// What the file holds.
#[derive(Clone)]
pub struct Keys(Vec<[u8; KEY_BYTES]>);

pub struct Keyring {
    file: File,
    syncs: Syncs,
    keys: Keys,
    /// By the key of the row.
    in_use: HashMap<Bytes, Slot>,
    /// Their rows are gone, and they have yet to be overwritten.
    spent: Vec<Slot>,
    /// Overwritten, though perhaps not yet on disk.
    unsynced: Vec<Slot>,
    /// On disk, and never used.
    ready: Vec<Slot>,
}

impl Keyring {
    /// Decrypts the secrets in `contents`, which is all that the store holds.
    pub fn open(path: &Path, contents: &mut Contents, syncs: &Syncs) -> anyhow::Result<Self> {
        let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        syncs.note(File::open(path.with_file_name("."))?.sync_all())?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let keys = Keys(bytes.as_chunks().0.to_vec());
        let in_use = keys.decrypt(contents)?;
        let used = HashSet::<&Slot>::from_iter(in_use.values());
        let spent = Vec::from_iter((0..keys.0.len() as Slot).filter(|slot| !used.contains(slot)));
        let mut keyring =
            Self { file, syncs: syncs.clone(), keys, in_use, spent, unsynced: Vec::new(), ready: Vec::new() };
        keyring.overwrite_spent()?;
        keyring.sync()?;
        Ok(keyring)
    }

    /// Goes on in a new file.
    pub fn rewrite(&mut self, path: &Path) -> anyhow::Result<()> {
        files::write_private(path, self.keys.0.as_flattened())?;
        self.file = File::options().write(true).open(path)?;
        Ok(())
    }

    pub fn keys(&self) -> Keys {
        self.keys.clone()
    }

    /// `writes` as they are to be stored. Their keys stay ready until [`Keyring::on_stored`], for a retry to use.
    pub fn encrypt(&mut self, writes: &[Write]) -> anyhow::Result<Vec<Write>> {
        let mut encrypted = writes.to_vec();
        let secrets = Vec::from_iter(encrypted.iter_mut().filter(|write| write.table == RUN_ENV));
        self.make_ready(secrets.len())?;
        let values = secrets.into_iter().filter_map(|write| write.value.as_mut());
        for (value, slot) in values.zip(self.ready.iter().rev()) {
            *value = self.keys.seal(*slot, value)?;
        }
        Ok(encrypted)
    }

    /// For when what [`Keyring::encrypt`] made of `writes` is durable.
    pub fn on_stored(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        for Write { key, value, .. } in writes.iter().filter(|write| write.table == RUN_ENV) {
            let replaced = match value {
                Some(_) => self.in_use.insert(key.clone(), self.ready.pop().expect("`encrypt` made it ready")),
                None => self.in_use.remove(key),
            };
            self.spent.extend(replaced);
        }
        self.overwrite_spent()
    }

    /// Their keys are overwritten by the next [`Keyring::on_stored`].
    pub fn on_all_deleted(&mut self) {
        self.spent.extend(self.in_use.drain().map(|(_, slot)| slot));
    }

    /// Puts the overwritten keys on disk.
    pub fn sync(&mut self) -> anyhow::Result<()> {
        if self.unsynced.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.syncs.note(self.file.sync_data()) {
            // The kernel may have dropped these writes, so a second sync would prove nothing.
            self.spent.append(&mut self.unsynced);
            return Err(error.into());
        }
        self.ready.append(&mut self.unsynced);
        Ok(())
    }

    fn make_ready(&mut self, needed: usize) -> anyhow::Result<()> {
        if self.ready.len() >= needed {
            return Ok(());
        }
        let unused = self.ready.len() + self.unsynced.len() + self.spent.len();
        let first = self.keys.0.len();
        self.keys.0.resize(first + (needed + SPARE_KEYS).saturating_sub(unused), [0; KEY_BYTES]);
        self.spent.extend(first as Slot..self.keys.0.len() as Slot);
        self.overwrite_spent()?;
        self.sync()
    }

    fn overwrite_spent(&mut self) -> anyhow::Result<()> {
        self.spent.sort_unstable();
        for adjacent in self.spent.chunk_by(|slot, next| slot + 1 == *next) {
            let first = adjacent[0] as usize;
            let keys = self.keys.0[first..first + adjacent.len()].as_flattened_mut();
            fill_randomly(keys)?;
            self.file.write_all_at(keys, (first * KEY_BYTES) as u64)?;
        }
        self.unsynced.append(&mut self.spent);
        Ok(())
    }
}

impl Keys {
    /// Returns the slot of each row.
    pub fn decrypt(&self, contents: &mut Contents) -> anyhow::Result<HashMap<Bytes, Slot>> {
        let mut slots = HashMap::new();
        for (id, row) in contents.0.get_mut(RUN_ENV).into_iter().flatten() {
            let (slot, secret) = self.unseal(row).context(KEY_MISSING)?;
            slots.insert(id.clone(), slot);
            *row = secret;
        }
        Ok(slots)
    }

    /// A row of any table, as it was before it was stored.
    pub fn decrypt_row(&self, mut row: Write) -> anyhow::Result<Write> {
        if row.table == RUN_ENV
            && let Some(value) = &mut row.value
        {
            (_, *value) = self.unseal(value).context(KEY_MISSING)?;
        }
        Ok(row)
    }

    fn seal(&self, slot: Slot, secret: &[u8]) -> anyhow::Result<Bytes> {
        let mut nonce = [0; NONCE_LEN];
        fill_randomly(&mut nonce)?;
        let mut sealed = secret.to_vec();
        let cipher = self.cipher(slot).expect("every ready slot has a key");
        cipher
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .map_err(|_| anyhow!("a secret is too large to encrypt"))?;
        let mut row = Vec::new();
        row.put_u32_le(slot);
        row.put_slice(&nonce);
        row.put_slice(&sealed);
        Ok(row.into())
    }

    fn unseal(&self, mut row: &[u8]) -> Option<(Slot, Bytes)> {
        let slot = row.try_get_u32_le().ok()?;
        let (nonce, sealed) = row.split_first_chunk()?;
        let mut sealed = sealed.to_vec();
        let secret = self.cipher(slot)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut sealed);
        Some((slot, Bytes::copy_from_slice(secret.ok()?)))
    }

    fn cipher(&self, slot: Slot) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, self.0.get(slot as usize)?).ok().map(LessSafeKey::new)
    }
}

fn fill_randomly(bytes: &mut [u8]) -> anyhow::Result<()> {
    SystemRandom::new().fill(bytes).map_err(|_| anyhow!("the system gives no random numbers"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn store(keyring: &mut Keyring, writes: &[Write]) -> Contents {
        let encrypted = keyring.encrypt(writes).unwrap();
        keyring.on_stored(writes).unwrap();
        Contents::from_iter(encrypted)
    }

    #[test]
    fn a_copy_of_a_row_is_useless_once_the_row_is_deleted_or_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("keys");
        let opens = |copy: &Contents| {
            let keys = Keys(fs::read(&path).unwrap().as_chunks().0.to_vec());
            keys.decrypt(&mut copy.clone()).is_ok()
        };
        let mut keyring = Keyring::open(&path, &mut Contents::default(), &Syncs::of(directory.path())).unwrap();
        let copies = ["deleted", "replaced", "deleted at a crash", "kept"]
            .map(|id| store(&mut keyring, &[Write::put(RUN_ENV, id, "secret")]));
        assert_eq!(copies.each_ref().map(opens), [true; 4]);

        store(&mut keyring, &[Write::delete(RUN_ENV, "deleted"), Write::put(RUN_ENV, "replaced", "new")]);
        assert_eq!(copies.each_ref().map(opens), [false, false, true, true]);

        let mut surviving = copies[3].clone();
        Keyring::open(&path, &mut surviving, &Syncs::of(directory.path())).unwrap();
        assert_eq!(surviving, Contents::from_iter([Write::put(RUN_ENV, "kept", "secret")]));
        assert_eq!(copies.each_ref().map(opens), [false, false, false, true]);
    }

    #[test]
    fn the_file_grows_with_the_live_secrets_and_not_with_all_there_have_been() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("keys");
        let mut keyring = Keyring::open(&path, &mut Contents::default(), &Syncs::of(directory.path())).unwrap();
        for _ in 0..3 * SPARE_KEYS {
            store(&mut keyring, &[Write::put(RUN_ENV, "run", "secret"), Write::delete(RUN_ENV, "run")]);
        }
        assert!(fs::metadata(&path).unwrap().len() as usize <= (SPARE_KEYS + 4) * KEY_BYTES);
    }
}
