//! A GCS's port, whether or not it leads.
//!
//! A leader answers. Any other passes each call on to the leader, with its caller's own credentials, so every member's
//! address serves every client. While there is no leader, calls are held for a few seconds.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::response::IntoResponse;
use futures_util::FutureExt;
use http::header::ACCESS_CONTROL_ALLOW_ORIGIN;
use http::{HeaderValue, StatusCode};
use muster_common::metrics::Scrape;
use muster_common::rpc::leader::ELECTION_PATIENCE;
use muster_common::rpc::{self, Answer, Authenticator, Channel, Dialer, OTHERWISE, Request, Response, Routes};
use muster_common::rpc::{Listener, Serving};
use muster_common::tls::loopback;
use muster_proto::v1::{AwaitLeaderRequest, failover};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic::body::Body;

use super::access::{FrontAuthenticator, Tokens};
use super::public::{PROOF, READINESS};
use super::role::{GcsRole, Succession};
use super::{Gcs, api, console, leader_lease, metrics};
use crate::store::{Contents, Election, Fenced, Journal, Leader, group};

/// Counts the GCSs that a call has passed through. During a handover that can be two.
const HOPS_HEADER: &str = "muster-hops";
const MAX_HOPS: usize = 2;
/// How long calls that are under way get, when this GCS or the one that it relays to stops leading.
const GRACE: Duration = Duration::from_millis(300);

/// Why a GCS stops serving.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    Stopped,
    /// Another leads now. This one's memory is of no more use, but a new process could follow.
    Deposed,
}

impl Departure {
    /// For where no new process will follow.
    pub fn or_fenced(self) -> Result<(), Fenced> {
        if self == Self::Deposed { Err(Fenced) } else { Ok(()) }
    }
}

pub struct Front {
    pub(super) succession: Arc<Succession>,
    pub(super) tokens: Arc<Tokens>,
    /// For the other GCSs.
    dialer: Dialer,
    /// Set before the port opens.
    authenticator: OnceLock<Arc<dyn Authenticator>>,
    serving: Mutex<Option<Serving>>,
    /// A standby that the leader refuses must not take over, since no node would let it in.
    refused: CancellationToken,
}

impl Front {
    pub(super) fn new(election: Option<Election>, dialer: Dialer) -> Arc<Self> {
        Arc::new(Self {
            succession: Succession::new(election).into(),
            tokens: Arc::default(),
            dialer,
            authenticator: OnceLock::new(),
            serving: Mutex::default(),
            refused: CancellationToken::new(),
        })
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        api::failover::route_for_any_member(&mut routes, &self.succession);
        if let Some(member) = self.succession.member() {
            group::route(&mut routes, member);
        }
        let front = self.clone();
        routes.pass(OTHERWISE, move |request| front.answer(request));
        routes
    }

    /// Starts answering. The port stays open through every change of role.
    pub(super) fn listen(self: &Arc<Self>, mut listener: Listener, clients: Arc<dyn Authenticator>) {
        if self.dialer.expects_member {
            listener.members_of = self.dialer.token.clone();
        }
        if let Some(election) = &self.succession.election {
            self.tokens.follow(election);
        }
        let tokens = self.dialer.token.clone().map(|cluster| (cluster, self.tokens.clone()));
        let authenticator = FrontAuthenticator { others: clients, members: listener.members_of.clone(), tokens };
        let authenticator = self.authenticator.get_or_init(|| Arc::new(authenticator)).clone();
        *self.serving.lock() = Some(listener.spawn(self.routes(), authenticator));
        if let Some(election) = &self.succession.election {
            tokio::spawn(self.clone().keep_following(election.leader()));
        }
    }

    /// Follows until this GCS has won. `None` if `stop` resolves first.
    pub(super) async fn stand_by(
        &self,
        election: &Election,
        stop: impl Future,
    ) -> anyhow::Result<Option<(Leader, Journal, Contents)>> {
        tokio::select! {
            biased;
            error = self.failure() => Err(error),
            won = election.win() => {
                self.succession.role.send_replace(GcsRole::Promoted);
                won.map(Some)
            }
            never = self.tokens.keep_following(election) => match never {},
            _ = stop => {
                self.close().await;
                Ok(None)
            }
        }
    }

    /// Serves `routes`, which include those of `gcs`.
    pub(super) async fn lead(
        self: &Arc<Self>,
        gcs: &Gcs,
        mut routes: Routes,
        stop: impl Future,
    ) -> anyhow::Result<Departure> {
        let journal = &gcs.core.journal;
        api::failover::route_for_leader(&mut routes, &self.succession);
        leader_lease::require(&mut routes, journal);
        self.succession.role.send_replace(GcsRole::Leading(gcs.leader.clone(), Arc::new(routes), journal.clone()));
        let departure = tokio::select! {
            biased;
            error = self.failure() => return Err(error),
            _ = journal.fenced() => Departure::Deposed,
            () = self.succession.step_down.notified() => Departure::Deposed,
            _ = stop => Departure::Stopped,
        };
        // New calls are held for the next leader, while those under way are answered.
        self.succession.role.send_replace(GcsRole::Waiting);
        let _ = tokio::time::timeout(GRACE, journal.flush()).await;
        tokio::time::sleep(GRACE / 30).await;
        journal.close().await;
        self.close().await;
        Ok(departure)
    }

    async fn failure(&self) -> anyhow::Error {
        match self.succession.member() {
            Some(member) => member.failure().await,
            None => {
                self.refused.cancelled().await;
                anyhow::anyhow!("the GCS that leads on this Redis holds another token: give both the same one")
            }
        }
    }

    async fn close(&self) {
        let serving = self.serving.lock().take();
        if let Some(serving) = serving {
            serving.close(if self.succession.election.is_some() { GRACE } else { Duration::ZERO }).await;
        }
    }

    async fn keep_following(self: Arc<Self>, mut leaders: watch::Receiver<Option<Leader>>) {
        loop {
            let leader = leaders.borrow_and_update().clone();
            let channel = leader.map(|leader| self.dialer.channel(leader.address));
            let follow = async {
                if let Some(channel) = &channel {
                    self.follow(channel).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                changed = leaders.changed() => if changed.is_err() { return },
                never = follow => never,
            }
            self.succession.role.send_if_modified(|role| {
                let was_following = matches!(role, GcsRole::Following(..));
                if was_following {
                    *role = GcsRole::Waiting;
                }
                was_following
            });
            // One that hangs would otherwise hold its calls for ever.
            tokio::spawn(tokio::time::sleep(GRACE).map(move |()| channel.inspect(Channel::close)));
        }
    }

    async fn follow(&self, channel: &Channel) {
        let term = loop {
            match channel
                .call_within(2 * ELECTION_PATIENCE, failover::AWAIT_LEADER, &AwaitLeaderRequest::default())
                .await
            {
                Ok(leadership) => break leadership.term,
                Err(status) if status.code() == Code::Unauthenticated => self.refused.cancel(),
                Err(status) => tracing::debug!(cause = status.message(), "the leader does not serve yet"),
            }
            tokio::time::sleep(GRACE / 3).await;
        };
        // A leader that is handing over hears of its successor before it has stopped.
        let _ = self.succession.role.subscribe().wait_for(|role| matches!(role, GcsRole::Waiting)).await;
        tracing::info!(leader = %channel.address(), "standing by, and passing calls on to the leader");
        self.succession
            .role
            .send_replace(GcsRole::Following(Leader { address: channel.address(), term }, channel.clone()));
    }

    /// Answers as the leader would, wherever that is.
    pub fn answer(self: &Arc<Self>, request: Request) -> Answer {
        let path = request.uri().path();
        if path.starts_with(READINESS) {
            // The console, as another member has served it, asks where it could go on.
            return plainly(([(ACCESS_CONTROL_ALLOW_ORIGIN, "*")], self.readiness(path != READINESS)));
        }
        if let Some((name, authenticator)) = path.strip_prefix(PROOF).zip(self.authenticator.get()) {
            return attest(authenticator.clone(), name.into()).then(plainly).boxed();
        }
        // The console must open when no GCS leads, in order to say so.
        if let Some(asset) = console::assets::find(path) {
            return plainly(asset);
        }
        if path == console::MEMBERS {
            return console::members(self.succession.clone()).then(plainly).boxed();
        }
        if let GcsRole::Leading(_, routes, _) = &*self.succession.role.borrow() {
            return routes.answer(request);
        }
        match path {
            "/healthz" => plainly("ok\n"),
            "/metrics" => plainly(self.scrape()),
            _ => self.clone().hold(request).map(Ok).boxed(),
        }
    }

    /// `/readyz` says whether a call would be answered, and `/readyz/leader` whether by this GCS itself.
    fn readiness(&self, must_lead: bool) -> (StatusCode, &'static str) {
        match &*self.succession.role.borrow() {
            GcsRole::Leading(.., journal) if journal.holds_leader_lease() => (StatusCode::OK, "leader\n"),
            GcsRole::Following(..) if must_lead => (StatusCode::SERVICE_UNAVAILABLE, "follower\n"),
            GcsRole::Following(..) => (StatusCode::OK, "follower\n"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n"),
        }
    }

    fn scrape(&self) -> Scrape {
        let mut scrape = Scrape::of_this_process();
        metrics::of_role(&mut scrape, false, self.succession.election.as_ref());
        scrape
    }

    async fn hold(self: Arc<Self>, mut request: Request) -> Response {
        let is_grpc = rpc::is_grpc(request.headers());
        let may_relay = request.headers().get_all(HOPS_HEADER).iter().count() < MAX_HOPS;
        let can_serve = |role: &GcsRole| {
            matches!(role, GcsRole::Leading(..)) || (may_relay && matches!(role, GcsRole::Following(..)))
        };
        let refusal = match self.succession.await_role(ELECTION_PATIENCE, can_serve).await {
            Ok(GcsRole::Leading(_, routes, _)) => {
                return routes.answer(request).await.unwrap_or_else(|never| match never {});
            }
            Ok(GcsRole::Following(_, channel)) => {
                request.headers_mut().append(HOPS_HEADER, HeaderValue::from_static("1"));
                match channel.relay(request).await {
                    Ok(response) => return response,
                    Err(_) => rpc::leader_changed(),
                }
            }
            Ok(GcsRole::Waiting | GcsRole::Promoted) => rpc::leader_changed(),
            Err(status) => status,
        };
        if is_grpc {
            return refusal.into_http();
        }
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", refusal.message())).into_response().map(Body::new)
    }
}

/// Each GCS answers for itself, since the certificate is its own process's.
async fn attest(authenticator: Arc<dyn Authenticator>, name: String) -> (StatusCode, String) {
    match rpc::proof_for_client(&*authenticator, &name).await {
        Some(proof) => (StatusCode::OK, loopback::attested_certificate(&proof)),
        None => (StatusCode::NOT_FOUND, "the token is wrong\n".into()),
    }
}

fn plainly(answer: impl IntoResponse) -> Answer {
    std::future::ready(Ok(answer.into_response().map(Body::new))).boxed()
}
