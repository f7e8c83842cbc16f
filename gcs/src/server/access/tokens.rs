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

use super::page::{PageAuthenticator, page_key};
use crate::machine::Turn;
use crate::store::{Election, META, TOKENS, TOKENS_VERSION_KEY};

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
    by_page_key: HashMap<Bytes, Arc<NamedToken>>,
    /// By name.
    proofs: HashMap<String, Proof>,
    /// How many have been made, and are not yet stored.
    being_made: usize,
    /// The ids of those whose revocation is not yet stored.
    being_revoked: HashSet<String>,
}

/// Whether it has the form of a named token, or is shown where the page key of one would do.
pub(super) fn may_be_named(shown: &Token, path: &str) -> bool {
    shown.is_named() || PageAuthenticator::is_open_to_key(path)
}

impl Tokens {
    /// The token that was shown for `path`, or whose page key was.
    pub(super) fn find(&self, shown: &Token, path: &str) -> Option<Arc<NamedToken>> {
        if shown.is_named() {
            return self.index.read().by_digest.get(&shown.digest()[..]).map(|(token, _)| token.clone());
        }
        let digest = PageAuthenticator::is_open_to_key(path).then(|| shown.digest())?;
        self.index.read().by_page_key.get(&digest[..]).cloned()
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
        let (info, token) =
            (TokenInfo { id, user, role: role.into(), created_at_ms: turn.now.unix_ms() }, Token::named(role));
        let record = TokenRecord {
            info: Some(info.clone()),
            proof: Proof::of(&token).encode().into(),
            page_key_digest: page_key(&token).digest().to_vec().into(),
        };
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
        let is_meant = |token: &TokenInfo| token.id.eq_ignore_ascii_case(reference) || token.user == reference;
        let meant = index.by_digest.iter().filter(|(_, (token, _))| is_meant(&token.info));
        let (digests, revoked): (HashSet<_>, Vec<_>) =
            meant.map(|(digest, (token, _))| (digest.clone(), token.info.clone())).unzip();
        digests.iter().for_each(|digest| turn.delete(TOKENS, digest));
        mark_changed(turn);
        index.being_revoked.extend(revoked.iter().map(|token| token.id.clone()));
        let tokens = self.clone();
        turn.on_stored(move || tokens.index.write().remove_if(|digest| digests.contains(digest)));
        revoked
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

fn mark_changed<Effect>(turn: &mut Turn<Effect>) {
    turn.put(META, TOKENS_VERSION_KEY, || fastrand::u64(..).to_string());
}

impl Index {
    /// Makes it match the stored table. A damaged row lets nobody in.
    fn load(&mut self, rows: BTreeMap<Bytes, Bytes>) {
        self.remove_if(|digest| !rows.contains_key(digest));
        for (digest, row) in rows {
            if !self.by_digest.contains_key(&digest)
                && let Ok(record) = TokenRecord::decode(row)
            {
                self.insert(digest, record);
            }
        }
    }

    fn insert(&mut self, digest: Bytes, mut record: TokenRecord) {
        let token = Arc::new(NamedToken { info: record.info.take().unwrap_or_default(), revoked: <_>::default() });
        self.proofs.extend(Proof::decode(&record.proof).map(|proof| (proof.name(), proof)));
        self.by_page_key.insert(record.page_key_digest.clone(), token.clone());
        self.by_digest.insert(digest, (token, record));
    }

    /// Ends their calls too.
    fn remove_if(&mut self, is_meant: impl Fn(&Bytes) -> bool) {
        for (_, (token, record)) in self.by_digest.extract_if(|digest, _| is_meant(digest)) {
            self.by_page_key.remove(&record.page_key_digest);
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
        assert!(tokens.list().is_empty() && tokens.find(&secret, "/").is_none());
        journal.next_batch(usize::MAX).finish();
        let token = tokens.find(&secret, "/").unwrap();
        assert!(!tokens.is_revoked(&token));

        assert_eq!(driver.on_event(|_, turn| tokens.revoke("ann", turn)), std::slice::from_ref(&info));
        assert_eq!(tokens.list(), [info]);
        assert!(tokens.is_revoked(&token) && !token.revoked.is_cancelled());
        journal.next_batch(usize::MAX).finish();
        assert!(tokens.list().is_empty() && tokens.find(&secret, "/").is_none() && token.revoked.is_cancelled());
    }
}
