//! Keeping runs' variables and the authority's key from whoever reads Redis or a backup. There they are encrypted under a
//! key that is derived from the cluster's token, which is in neither.
//!
//! Only format 3 has sealed rows. One starts with a zero, as neither a record nor PEM does.

use std::path::Path;

use anyhow::{Context, bail};
use bytes::Bytes;
use muster_common::id::Id;
use muster_common::{Token, text};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::{AUTHORITY_CERTIFICATE_KEY, AUTHORITY_KEY, Contents, Journal, META, RUN_ENV, Write};

/// Tells which token a row was sealed under, and gives none of it away.
type SealId = Id<4, 's'>;

#[derive(Clone)]
pub struct Seal {
    id: SealId,
    key: LessSafeKey,
}

impl Seal {
    pub fn of(token: &Token) -> Self {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &token.derive_bytes("seal")).expect("it has 32 bytes");
        let id = *token.derive_bytes("seal id").first_chunk().expect("it has 32 bytes");
        Self { id: Id(id), key: LessSafeKey::new(key) }
    }

    /// Whether `write` stores a secret in clear.
    pub fn is_needed_by(write: &Write) -> bool {
        let is_secret = write.table == RUN_ENV || (write.table == META && write.key == AUTHORITY_KEY);
        is_secret && write.value.as_ref().is_some_and(|value| sealed_under(value).is_none())
    }

    /// Changes only a write that needs it.
    pub fn apply(&self, write: Write) -> Write {
        let Some(value) = write.value.as_ref().filter(|_| Self::is_needed_by(&write)) else { return write };
        let (nonce, mut secret) = (Id::<NONCE_LEN, 'n'>::random().0, value.to_vec());
        let sealing =
            self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(&write.key), &mut secret);
        sealing.expect("no row is too large for the cipher");
        Write { value: Some([&[0], &self.id.0[..], &nonce, &secret].concat().into()), ..write }
    }

    fn open(&self, key: &[u8], row: &[u8]) -> Option<Bytes> {
        let (nonce, sealed) = row.get(1 + self.id.0.len()..)?.split_first_chunk()?;
        let mut sealed = sealed.to_vec();
        let secret = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(key), &mut sealed);
        secret.ok().map(|secret| Bytes::copy_from_slice(secret))
    }
}

fn sealed_under(row: &[u8]) -> Option<SealId> {
    row.strip_prefix(&[0])?.first_chunk().copied().map(Id)
}

/// The flags for a store whose secrets are sealed under another token than the GCS has.
#[derive(Clone, Default, clap::Args)]
pub struct SealSettings {
    /// The token from before a change, which opens the secrets in Redis or in a restored backup
    #[arg(long, value_name = "FILE")]
    pub previous_token_file: Option<std::path::PathBuf>,

    /// Give up the secrets of a token that is lost; a GCS that meets them prints this id, and what would go
    #[arg(long, value_name = "ID")]
    pub lost_token: Option<String>,
}

/// Opens what is sealed, for a GCS that starts.
pub struct Unsealer {
    current: Option<Seal>,
    previous: Option<Seal>,
    lost: Option<String>,
    /// The store keeps its secrets sealed, as Redis does.
    stays_sealed: bool,
}

impl Unsealer {
    pub fn new(settings: &SealSettings, token: Option<&Token>, stays_sealed: bool) -> anyhow::Result<Self> {
        let read = |path: &Path| {
            Token::from_file(path)?.with_context(|| format!("--previous-token-file: there is no {}", path.display()))
        };
        Ok(Self {
            current: token.map(Seal::of),
            previous: settings.previous_token_file.as_deref().map(read).transpose()?.as_ref().map(Seal::of),
            lost: settings.lost_token.as_ref().map(|id| id.trim().to_lowercase()),
            stays_sealed,
        })
    }

    /// The value in clear, unless no token at hand opens it.
    pub fn open(&self, key: &[u8], row: &Bytes) -> Option<Bytes> {
        let Some(id) = sealed_under(row) else { return Some(row.clone()) };
        self.current.iter().chain(&self.previous).find(|seal| seal.id == id)?.open(key, row)
    }

    /// Leaves `contents` in clear, and stores again what the next start could not open, or need not.
    pub fn restore(&self, journal: &Journal, contents: &mut Contents) -> anyhow::Result<()> {
        journal.submit(self.unseal(contents)?, || ());
        Ok(())
    }

    fn unseal(&self, contents: &mut Contents) -> anyhow::Result<Vec<Write>> {
        let authority = contents.get(META, AUTHORITY_KEY).map(|row| (META, Bytes::from(AUTHORITY_KEY), row.clone()));
        let variables = contents.table(RUN_ENV).into_iter().map(|(run, row)| (RUN_ENV, run, row));
        let (mut changes, mut unopened) = (Vec::new(), Vec::new());
        for (table, key, row) in authority.into_iter().chain(variables) {
            let Some(id) = sealed_under(&row) else { continue };
            let is_under = |seal: &Option<Seal>| seal.as_ref().is_some_and(|seal| seal.id == id);
            let writes = match self.open(&key, &row) {
                Some(secret) => vec![Write::put(table, key, secret)],
                None if is_under(&self.current) || is_under(&self.previous) => {
                    bail!("the store's table {table} is damaged")
                }
                None if self.lost != Some(id.to_string()) => {
                    unopened.push((id, table));
                    continue;
                }
                None if table == META => vec![Write::delete(META, key), Write::delete(META, AUTHORITY_CERTIFICATE_KEY)],
                None => vec![Write::delete(table, key)],
            };
            writes.iter().for_each(|write| contents.apply(write.clone()));
            if !(self.stays_sealed && is_under(&self.current)) {
                changes.extend(writes);
            }
        }
        let Some((id, first)) = unopened.first() else { return Ok(changes) };
        let runs = text::count(unopened.iter().filter(|(_, table)| *table == RUN_ENV).count(), "run");
        let pin = if *first == META { ", and gives the cluster a new pin" } else { "" };
        bail!(
            "the store's secrets are sealed under another token: give this GCS that one, or to change it, name the old one \
             with --previous-token-file. If it is lost, `--lost-token {id}` cancels {runs} with variables{pin}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::KV;

    fn in_clear() -> Contents {
        let secrets = [Write::put(RUN_ENV, "run", "a secret"), Write::put(META, AUTHORITY_KEY, "a secret key")];
        secrets
            .into_iter()
            .chain([Write::put(META, AUTHORITY_CERTIFICATE_KEY, "public"), Write::put(KV, "k", "\0value")])
            .collect()
    }

    fn sealed(seal: &Seal) -> Contents {
        in_clear().into_writes().map(|write| seal.apply(seal.apply(write))).collect()
    }

    fn unsealer(current: &Seal) -> Unsealer {
        Unsealer { current: Some(current.clone()), previous: None, lost: None, stays_sealed: true }
    }

    #[test]
    fn what_is_sealed_opens_with_its_token_and_is_stored_again_only_after_a_change() {
        let [old, new] = [(); 2].map(|()| Seal::of(&Token::random()));
        assert!(sealed(&old).into_writes().all(|row| memchr::memmem::find(&row.value.unwrap(), b"secret").is_none()));
        let changed = Unsealer { previous: Some(old.clone()), ..unsealer(&new) };
        let imported = Unsealer { stays_sealed: false, ..unsealer(&old) };
        for (unsealer, stored_again) in [(unsealer(&old), 0), (changed, 2), (imported, 2)] {
            let mut contents = sealed(&old);
            assert_eq!(unsealer.unseal(&mut contents).unwrap().len(), stored_again);
            assert_eq!(contents, in_clear());
        }
    }

    #[test]
    fn secrets_are_given_up_only_for_the_token_that_is_named_as_lost() {
        let [old, new] = [(); 2].map(|()| Seal::of(&Token::random()));
        let losing = |seal: &Seal| Unsealer { lost: Some(seal.id.to_string()), ..unsealer(&new) };
        let refusal = losing(&new).unseal(&mut sealed(&old)).unwrap_err().to_string();
        assert!(refusal.contains(&format!("`--lost-token {}` cancels 1 run", old.id)), "{refusal}");
        let mut contents = sealed(&old);
        assert!(losing(&old).unseal(&mut contents).unwrap().iter().all(|write| write.value.is_none()));
        assert_eq!(Vec::from_iter(contents.into_writes()), [Write::put(KV, "k", "\0value")]);
    }

    #[test]
    fn one_run_cannot_be_given_the_variables_of_another() {
        let seal = Seal::of(&Token::random());
        let mut contents =
            Contents::from_iter([Write::put(RUN_ENV, "other", sealed(&seal).get(RUN_ENV, "run").unwrap().clone())]);
        assert!(unsealer(&seal).unseal(&mut contents).unwrap_err().to_string().contains("damaged"));
    }
}
