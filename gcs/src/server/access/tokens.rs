//! The tokens that have a name, as they are stored. Only their digests are kept.
//!
//! A GCS that follows learns of them from its election, a moment late. So it catches up before it refuses one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_common::id::Id;
use muster_common::rpc::NamedToken;
use muster_common::tls::Proof;
use muster_common::{Time, Token};
use muster_proto::store::TokenRecord;
use muster_proto::v1::{Role, TokenInfo};
use parking_lot::RwLock;
use prost::Message;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::machine::Turn;
use crate::store::{Contents, Election, Journal, META, RESTORED_KEY, TOKENS, TOKENS_VERSION_KEY, Write};

/// One for each node of the largest fleet.
const MAX_TOKENS: usize = 100_000;
const FOLLOW_PERIOD: Duration = Duration::from_millis(50);
const CATCH_UP_DEADLINE: Duration = Duration::from_secs(1);
/// All who wait share one catching up, and this pause follows it. So a flood of bad tokens costs the leader little.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Tokens {
    index: RwLock<Index>,
    wants_catching_up: Notify,
    /// When the last catching up began. [`Time::NEVER`] once this GCS leads.
    caught_up_at: watch::Sender<Time>,
}

#[derive(Default)]
struct Index {
    by_digest: HashMap<Bytes, (Arc<NamedToken>, TokenRecord)>,
    by_id: HashMap<String, Arc<NamedToken>>,
    /// By name.
    proofs: HashMap<String, Proof>,
    /// How many have been made, and are not yet stored.
    being_made: usize,
    /// The ids of those whose revocation is not yet stored.
    being_revoked: HashSet<String>,
}

impl Tokens {
    pub fn with_digest(&self, digest: &[u8]) -> Option<Arc<NamedToken>> {
        self.index.read().by_digest.get(digest).map(|(token, _)| token.clone())
    }

    pub(super) fn with_id(&self, id: &str) -> Option<Arc<NamedToken>> {
        self.index.read().by_id.get(id).cloned()
    }

    pub(super) fn proof(&self, name: &str) -> Option<Proof> {
        self.index.read().proofs.get(name).cloned()
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<TokenInfo> {
        let mut tokens = Vec::from_iter(self.index.read().by_digest.values().map(|(token, _)| token.info.clone()));
        tokens.sort_by(|a, b| (a.created_at_ms, &a.id).cmp(&(b.created_at_ms, &b.id)));
        tokens
    }

    /// For a turn, which must go by what earlier turns have decided, stored or not.
    pub fn is_revoked(&self, token: &NamedToken) -> bool {
        let index = self.index.read();
        token.revoked.is_cancelled() || index.being_revoked.contains(&token.info.id)
    }

    /// The token works once the turn is stored.
    pub fn create<Effect>(
        self: &Arc<Self>,
        user: String,
        role: Role,
        turn: &mut Turn<Effect>,
    ) -> Result<(TokenInfo, Token), Status> {
        let index = &mut *self.index.write();
        if index.by_digest.len() + index.being_made >= MAX_TOKENS {
            return Err(Status::resource_exhausted(format!("a cluster has at most {MAX_TOKENS} tokens: revoke some")));
        }
        let id = Id::<6, 't'>::random().to_string();
        let info = TokenInfo { id, user, role: role.into(), created_at_ms: turn.now.unix_ms(), held: false };
        let token = Token::named(role);
        let record = TokenRecord { info: Some(info.clone()), proof: Proof::of(&token).encode().into() };
        let (tokens, digest) = (self.clone(), Bytes::copy_from_slice(&token.digest()));
        turn.put(TOKENS, &digest, || record.encode_to_vec());
        mark_changed(turn);
        index.being_made += 1;
        turn.on_stored(move || {
            let index = &mut *tokens.index.write();
            index.being_made -= 1;
            index.insert(digest, record);
        });
        Ok((info, token))
    }

    /// The token with this id, or all of the user of this name. They work until the turn is stored.
    pub fn revoke<Effect>(self: &Arc<Self>, reference: &str, turn: &mut Turn<Effect>) -> Vec<TokenInfo> {
        let index = &mut *self.index.write();
        let meant = index.by_digest.iter().filter(|(_, (token, _))| is_meant_by(reference, &token.info));
        let (digests, revoked): (HashSet<_>, Vec<_>) =
            meant.map(|(digest, (token, _))| (digest.clone(), token.info.clone())).unzip();
        digests.iter().for_each(|digest| turn.delete(TOKENS, digest));
        mark_changed(turn);
        index.being_revoked.extend(revoked.iter().map(|token| token.id.clone()));
        let tokens = self.clone();
        turn.on_stored(move || tokens.index.write().remove_if(|digest| digests.contains(digest)));
        revoked
    }

    /// Those that are held, of the ones that [`Tokens::revoke`] would take, or with no `reference` of all. They work once the
    /// turn is stored.
    pub fn release<Effect>(self: &Arc<Self>, reference: &str, turn: &mut Turn<Effect>) -> Vec<TokenInfo> {
        let index = self.index.read();
        let is_due = |token: &TokenInfo| {
            token.held
                && !index.being_revoked.contains(&token.id)
                && (reference.is_empty() || is_meant_by(reference, token))
        };
        let mut records = Vec::new();
        for (digest, (token, record)) in index.by_digest.iter().filter(|(_, (token, _))| is_due(&token.info)) {
            let record = TokenRecord { info: Some(TokenInfo { held: false, ..token.info.clone() }), ..record.clone() };
            turn.put(TOKENS, digest, || record.encode_to_vec());
            records.push((digest.clone(), record));
        }
        mark_changed(turn);
        let (tokens, released) = (self.clone(), records.iter().filter_map(|(_, record)| record.info.clone()).collect());
        turn.on_stored(move || {
            records.into_iter().for_each(|(digest, record)| tokens.index.write().insert(digest, record))
        });
        released
    }

    /// For a turn: whether the user is left with a token that can run work.
    pub fn can_work(&self, user: &str) -> bool {
        let index = self.index.read();
        let is_left = |token: &TokenInfo| !index.being_revoked.contains(&token.id);
        index.by_id.values().any(|it| it.info.user == user && it.info.role().can_work() && is_left(&it.info))
    }

    /// For a GCS that is about to lead, with the stored table.
    pub fn take_over(&self, rows: BTreeMap<Bytes, Bytes>) {
        self.index.write().load(rows);
        self.caught_up_at.send_replace(Time::NEVER);
    }

    /// For a GCS that does not lead. It costs next to nothing unless the tokens have changed.
    pub fn follow(&self, election: &Election) {
        if let Some(rows) = election.take_changed_tokens() {
            self.index.write().load(rows);
        }
    }

    pub async fn keep_following(&self, election: &Election) -> Infallible {
        loop {
            if timeout(FOLLOW_PERIOD, self.wants_catching_up.notified()).await.is_err() {
                self.follow(election);
                continue;
            }
            let began = Time::now();
            let _ = timeout(CATCH_UP_DEADLINE, election.catch_up()).await;
            self.follow(election);
            self.caught_up_at.send_replace(began);
            sleep(CATCH_UP_PAUSE).await;
        }
    }

    /// Resolves once this GCS knows every token that had been made at the call, or has failed to find out.
    pub(super) async fn catch_up(&self) {
        let asked_at = Time::now();
        self.wants_catching_up.notify_one();
        let _ = self.caught_up_at.subscribe().wait_for(|began| *began >= asked_at).await;
    }
}

/// A backup may have tokens that were revoked after it was made. Those of nodes go on working, or all work would end.
pub fn hold_if_restored(journal: &Journal, contents: &mut Contents) {
    if contents.get(META, RESTORED_KEY).is_none() {
        return;
    }
    let hold = |(digest, row): (Bytes, Bytes)| {
        let mut record = TokenRecord::decode(row).ok()?;
        record.info.as_mut().filter(|info| info.role() != Role::Node)?.held = true;
        Some(Write::put(TOKENS, digest, record.encode_to_vec()))
    };
    let mut writes = Vec::from_iter(contents.table(TOKENS).into_iter().filter_map(hold));
    if !writes.is_empty() {
        tracing::warn!(
            tokens = writes.len(),
            "people's tokens are held after this restore, until `muster token release`"
        );
    }
    writes.push(Write::put(META, TOKENS_VERSION_KEY, new_version()));
    writes.iter().for_each(|write| contents.apply(write.clone()));
    journal.submit(writes, || ());
}

fn is_meant_by(reference: &str, token: &TokenInfo) -> bool {
    token.id.eq_ignore_ascii_case(reference) || token.user == reference
}

fn mark_changed<Effect>(turn: &mut Turn<Effect>) {
    turn.put(META, TOKENS_VERSION_KEY, new_version);
}

fn new_version() -> String {
    fastrand::u64(..).to_string()
}

impl Index {
    /// Makes it match the stored table. A damaged row lets nobody in.
    fn load(&mut self, rows: BTreeMap<Bytes, Bytes>) {
        self.remove_if(|digest| !rows.contains_key(digest));
        for (digest, row) in rows {
            if let Ok(record) = TokenRecord::decode(row)
                && self.by_digest.get(&digest).map(|(known, _)| &known.info) != record.info.as_ref()
            {
                self.insert(digest, record);
            }
        }
    }

    fn insert(&mut self, digest: Bytes, mut record: TokenRecord) {
        let revoked = self.by_digest.get(&digest).map(|(known, _)| known.revoked.clone()).unwrap_or_default();
        let token = Arc::new(NamedToken { info: record.info.take().unwrap_or_default(), revoked });
        self.proofs.extend(Proof::decode(&record.proof).map(|proof| (proof.name(), proof)));
        self.by_id.insert(token.info.id.clone(), token.clone());
        self.by_digest.insert(digest, (token, record));
    }

    /// Ends their calls too.
    fn remove_if(&mut self, is_meant: impl Fn(&Bytes) -> bool) {
        for (_, (token, record)) in self.by_digest.extract_if(|digest, _| is_meant(digest)) {
            self.by_id.remove(&token.info.id);
            self.proofs.remove(&Proof::decode(&record.proof).map(|proof| proof.name()).unwrap_or_default());
            self.being_revoked.remove(&token.info.id);
            token.revoked.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::{Driver, Host, Machine};
    use crate::nodes::Membership;
    use crate::store::Journal;
    use crate::store::events::Events;

    struct NoState;

    impl Machine for NoState {
        type Effect = ();
        type Snapshot = ();

        fn snapshot(&self) {}

        fn next_time(&self) -> Time {
            Time::NEVER
        }

        fn on_time(&mut self, _: &mut Turn<()>) {}

        fn on_clock_step(&mut self, _: &mut Turn<()>) {}

        fn settle(&mut self, _: &mut Turn<()>) {}

        fn check_invariants(&self, _: &Membership) {}
    }

    #[test]
    fn callers_see_a_change_only_once_it_is_stored_and_turns_see_it_at_once() {
        let (journal, tokens) = (Journal::without_writer(), Arc::<Tokens>::default());
        let driver = Driver::new(Host::new(journal.clone(), Arc::new(Events::new(0)), 1, Time::now), NoState, drop);
        let (info, secret) = driver.on_event(|_, turn| tokens.create("ann".into(), Role::User, turn)).unwrap();
        assert!(tokens.list().is_empty() && tokens.with_digest(&secret.digest()).is_none());
        journal.next_batch(usize::MAX).finish();
        let token = tokens.with_digest(&secret.digest()).unwrap();
        assert!(!tokens.is_revoked(&token));

        assert_eq!(driver.on_event(|_, turn| tokens.revoke("ann", turn)), std::slice::from_ref(&info));
        assert_eq!(tokens.list(), [info]);
        assert!(tokens.is_revoked(&token) && !token.revoked.is_cancelled());
        journal.next_batch(usize::MAX).finish();
        assert!(
            tokens.list().is_empty() && tokens.with_digest(&secret.digest()).is_none() && token.revoked.is_cancelled()
        );
    }
}
