//! The tokens that have a name. Only their digests are kept.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use muster_common::id::Id;
use muster_common::rpc::NamedToken;
use muster_common::tls::Proof;
use muster_common::{Time, Token};
use muster_proto::store::TokenRecord;
use muster_proto::v1::{Role, TokenInfo};
use parking_lot::RwLock;
use prost::Message;
use tonic::Status;

use super::page::{PageAuthenticator, page_key};
use crate::machine::Writes;
use crate::store::{Election, META, TOKENS, TOKENS_VERSION_KEY};

/// One for each node of the largest fleet.
const MAX_TOKENS: usize = 100_000;

#[derive(Default)]
pub struct Tokens(RwLock<Index>);

#[derive(Default)]
struct Index {
    by_digest: HashMap<Bytes, (Arc<NamedToken>, TokenRecord)>,
    by_page_key: HashMap<Bytes, Arc<NamedToken>>,
    /// By name.
    proofs: HashMap<String, Proof>,
    /// Of the rows that were last followed.
    version: Option<Bytes>,
}

impl Tokens {
    pub fn is_empty(&self) -> bool {
        self.0.read().by_digest.is_empty()
    }

    /// The token that was shown for `path`, or whose page key was.
    pub(super) fn find(&self, shown: &Token, path: &str) -> Option<Arc<NamedToken>> {
        if shown.is_named() {
            return self.0.read().by_digest.get(&shown.digest()[..]).map(|(token, _)| token.clone());
        }
        let digest = PageAuthenticator::is_open_to_key(path).then(|| shown.digest())?;
        self.0.read().by_page_key.get(&digest[..]).cloned()
    }

    pub(super) fn proof(&self, name: &str) -> Option<Proof> {
        self.0.read().proofs.get(name).cloned()
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<TokenInfo> {
        let mut tokens = Vec::from_iter(self.0.read().by_digest.values().map(|(token, _)| token.info.clone()));
        tokens.sort_by(|a, b| (a.created_at_ms, &a.id).cmp(&(b.created_at_ms, &b.id)));
        tokens
    }

    pub fn create(
        &self,
        user: String,
        role: Role,
        now: Time,
        writes: &mut Writes,
    ) -> Result<(TokenInfo, Token), Status> {
        let index = &mut *self.0.write();
        if index.by_digest.len() >= MAX_TOKENS {
            return Err(Status::resource_exhausted(format!("a cluster has at most {MAX_TOKENS} tokens: revoke some")));
        }
        let id = Id::<6, 't'>::random().to_string();
        let (info, token) =
            (TokenInfo { id, user, role: role.into(), created_at_ms: now.unix_ms() }, Token::named(role));
        let record = TokenRecord {
            info: Some(info.clone()),
            proof: Proof::of(&token).encode().into(),
            page_key_digest: page_key(&token).digest().to_vec().into(),
        };
        writes.put(TOKENS, token.digest(), || record.encode_to_vec());
        mark_changed(writes);
        index.insert(token.digest().to_vec().into(), record);
        Ok((info, token))
    }

    /// The token with this id, or all of the user of this name.
    pub fn revoke(&self, reference: &str, writes: &mut Writes) -> Vec<TokenInfo> {
        let is_meant =
            |_: &Bytes, token: &TokenInfo| token.id.eq_ignore_ascii_case(reference) || token.user == reference;
        let revoked = self.0.write().revoke_if(is_meant);
        revoked.iter().for_each(|(digest, _)| writes.delete(TOKENS, digest));
        mark_changed(writes);
        revoked.into_iter().map(|(_, token)| token).collect()
    }

    /// For a GCS that does not lead. It costs little unless the tokens have changed.
    pub fn follow(&self, election: &dyn Election) {
        let version = election.credentials(META).remove(TOKENS_VERSION_KEY.as_bytes());
        if version.is_none() || version != self.0.read().version {
            self.load(election.credentials(TOKENS));
            self.0.write().version = version;
        }
    }

    /// Makes it match the stored table. A damaged row lets nobody in.
    pub fn load(&self, rows: BTreeMap<Bytes, Bytes>) {
        let index = &mut *self.0.write();
        index.revoke_if(|digest, _| !rows.contains_key(digest));
        for (digest, row) in rows {
            if !index.by_digest.contains_key(&digest)
                && let Ok(record) = TokenRecord::decode(row)
            {
                index.insert(digest, record);
            }
        }
    }
}

fn mark_changed(writes: &mut Writes) {
    writes.put(META, TOKENS_VERSION_KEY, || fastrand::u64(..).to_string());
}

impl Index {
    fn insert(&mut self, digest: Bytes, mut record: TokenRecord) {
        let token = Arc::new(NamedToken { info: record.info.take().unwrap_or_default(), revoked: <_>::default() });
        self.proofs.extend(Proof::decode(&record.proof).map(|proof| (proof.name(), proof)));
        self.by_page_key.insert(record.page_key_digest.clone(), token.clone());
        self.by_digest.insert(digest, (token, record));
    }

    fn revoke_if(&mut self, is_meant: impl Fn(&Bytes, &TokenInfo) -> bool) -> Vec<(Bytes, TokenInfo)> {
        let meant = self.by_digest.extract_if(|digest, (token, _)| is_meant(digest, &token.info));
        let revoke = |(digest, (token, record)): (Bytes, (Arc<NamedToken>, TokenRecord))| {
            self.by_page_key.remove(&record.page_key_digest);
            self.proofs.remove(&Proof::decode(&record.proof).map(|proof| proof.name()).unwrap_or_default());
            token.revoked.cancel();
            (digest, token.info.clone())
        };
        meant.map(revoke).collect()
    }
}
