//! Joining the cluster, staying in it, and leaving. The raylet waits for the GCS without limit, and reports in
//! whichever mode the GCS last named.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail};
use muster_common::rpc::Channel;
use muster_common::time::{backoff, millis};
use muster_common::tls::{JoiningKey, Tls};
use muster_common::{Address, NodeId, Time, Token, process};
use muster_proto::v1::standing::State;
use muster_proto::v1::*;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use crate::node::Node;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEADLINE: Duration = Duration::from_secs(3);
/// Joining waits for the store.
const JOIN_DEADLINE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Registration {
    pub name: String,
    pub address: Address,
    pub gcs_ip: IpAddr,
    pub tls: bool,
    /// Where a certificate from the cluster's authority goes, if one is needed.
    pub issued: Option<Arc<Tls>>,
}

pub struct Membership {
    gcs: Channel,
    token: Token,
    /// It changes with the node's address.
    registration: watch::Receiver<Registration>,
    /// A refusal of the first attempt to join is a mistake in how the raylet was started, and ends it. Once it has
    /// joined, or if it was reloaded, it may have commands to keep.
    pub(crate) outlasts_refusals: bool,
    /// The id under which it last joined, and the token that the GCS calls that with.
    joined_as: Option<(NodeId, Arc<Token>)>,
}

impl Membership {
    pub fn new(gcs: Channel, token: Token, registration: watch::Receiver<Registration>) -> Self {
        Self { gcs, token, registration, outlasts_refusals: false, joined_as: None }
    }

    /// Returns how the membership ended.
    pub async fn join_and_stay(&mut self, node: &Node) -> anyhow::Result<State> {
        self.join(node).await?;
        let Registration { name, address, .. } = self.registration.borrow().clone();
        tracing::info!(node = ?node.id(), name, %address, "joined the cluster");
        let mut standings = node.standing.subscribe();
        let end = loop {
            let standing = standings.borrow_and_update().clone();
            let mut registration = self.registration.clone();
            let reporting = standing.reporting.unwrap_or_default();
            tokio::select! {
                biased;
                () = async {}, if standing.state() != State::Member => break standing.state(),
                _ = standings.changed() => {}
                Ok(()) = registration.changed() => self.join(node).await?,
                () = self.push(node, reporting), if reporting.mode() == ReportingMode::Push => {}
                () = self.await_polls(node, reporting), if reporting.mode() != ReportingMode::Push => {}
            }
        };
        if end == State::Dead && node.last_called.lock().is_none() {
            tracing::warn!("the GCS never reached this node at {address}: check --advertise, TLS and firewalls");
        }
        Ok(end)
    }

    /// Returns whether the GCS has the last report. If not, it finds the port closed.
    pub(crate) async fn leave(&self, node: &Node) -> bool {
        let request = PushResourceReportRequest {
            node_id: node.id().bytes(),
            secret: node.secret().bytes(),
            report: Some(node.ledger().report()),
        };
        let reply = self.gcs.call_within(DEADLINE, membership::LEAVE, &request).await;
        reply.is_ok_and(|standing| standing.cluster_id == node.lineage.lock().cluster_id)
    }

    async fn join(&mut self, node: &Node) -> anyhow::Result<()> {
        let needs_key = self.registration.borrow().issued.is_some();
        let key = needs_key.then(JoiningKey::generate).transpose().context("cannot make a key")?;
        let mut last_code = None;
        for failures in 0.. {
            let registration = self.registration.borrow_and_update().clone();
            let Err(status) = self.register(node, &registration, key.as_ref()).await else { break };
            if self.is_dismissal(node, &status).await {
                break;
            }
            node.on_gcs_away();
            let gcs = self.gcs.addresses();
            let cause = status.message();
            match status.code() {
                _ if self.outlasts_refusals => {}
                Code::Unauthenticated => {
                    if let Some(cause) = self.why_no_token_helps().await {
                        bail!("cannot join {gcs}: {cause}");
                    }
                    bail!(
                        "the GCS at {gcs} refused the token: set MUSTER_TOKEN, or --token-file, to one from `muster token create --role node`"
                    )
                }
                Code::InvalidArgument | Code::FailedPrecondition | Code::PermissionDenied | Code::OutOfRange => {
                    bail!("cannot join {gcs}: {cause}")
                }
                _ => {}
            }
            if failures % 30 == 0 || last_code != Some(status.code()) {
                let hint = self.gcs.tls_hint(&status);
                tracing::warn!(cause, "cannot join the GCS at {gcs}; trying until it answers{hint}");
            }
            last_code = Some(status.code());
            sleep(jittered(backoff(Duration::from_millis(50), failures, Duration::from_secs(1)))).await;
        }
        self.outlasts_refusals = true;
        self.joined_as = node.token.load_full().map(|token| (node.id(), token));
        Ok(())
    }

    /// A token that worked, and that its own cluster no longer has, removes the node. Any other refusal may be a mistake
    /// in how the GCS was started, and counts as an outage.
    async fn is_dismissal(&self, node: &Node, failure: &Status) -> bool {
        let is_refused = failure.code() == Code::Unauthenticated && self.token.is_named();
        let Some((id, token)) = self.joined_as.as_ref().filter(|_| is_refused) else { return false };
        let ([question, dismissal], cluster_id) = (token.proofs_of_dismissal(), node.lineage.lock().cluster_id.clone());
        let request = CheckRefusalRequest {
            cluster_id: cluster_id.clone(),
            token_digest: self.token.digest().to_vec().into(),
            node_id: id.bytes(),
            proof: question.to_vec().into(),
        };
        let answer = self.gcs.anonymous().call_within(DEADLINE, membership::CHECK_REFUSAL, &request).await;
        if !answer.is_ok_and(|answer| *answer.proof_of_dismissal == dismissal) {
            return false;
        }
        tracing::error!("this node's token has been revoked, or the store was restored from before it was made");
        node.on_standing(Standing { state: State::Removed.into(), cluster_id, ..Standing::default() });
        true
    }

    /// A GCS that has no token can prove none, and says why only to a caller that asks for no proof.
    async fn why_no_token_helps(&self) -> Option<String> {
        let refusal = self.gcs.anonymous().call_within(DEADLINE, membership::CHECK_IN, &NodeIdentity::default()).await;
        refusal.err().filter(|status| status.code() == Code::PermissionDenied).map(|status| status.message().into())
    }

    /// The token that the GCS will call this node with.
    async fn enroll(&self, node: &Node) -> Result<Token, Status> {
        if !self.token.is_named() {
            return Ok(self.token.for_node(&node.id()));
        }
        let reply = self.gcs.call_within(JOIN_DEADLINE, membership::ENROLL, &identity(node)).await?;
        Token::new(&reply.token).map_err(|error| Status::failed_precondition(format!("it gave a bad token: {error}")))
    }

    async fn register(&self, node: &Node, registration: &Registration, key: Option<&JoiningKey>) -> Result<(), Status> {
        let Registration { name, address, gcs_ip, tls, issued } = registration;
        node.token.store(Some(self.enroll(node).await?.into()));
        let mut certificate = IssueCertificateReply::default();
        if let Some((key, serving)) = key.zip(issued.as_ref()) {
            let request = IssueCertificateRequest { public_key_pem: key.public_pem(), node: Some(identity(node)) };
            certificate = self.gcs.call_within(JOIN_DEADLINE, membership::ISSUE_CERTIFICATE, &request).await?;
            let installed =
                key.certified_by(&certificate.certificate_pem).and_then(|identity| serving.serve_as(identity));
            installed
                .map_err(|error| Status::failed_precondition(format!("it issued a bad certificate: {error:#}")))?;
        }
        let report = node.report_unless(0);
        let is_bound = node.standing.borrow().state() == State::Member || node.ledger().has_work();
        let (predecessors, was_reloaded, cluster_id) = {
            let mut lineage = node.lineage.lock();
            (lineage.before_joining(node.secret()), lineage.was_reloaded, lineage.cluster_id.clone())
        };
        let request = RegisterRequest {
            cluster_id: if is_bound { cluster_id } else { String::new() },
            predecessors: predecessors.iter().map(|secret| NodeId::of_secret(&secret.0).bytes()).collect(),
            secrets: predecessors.iter().chain([&node.secret()]).map(|secret| secret.bytes()).collect(),
            was_reloaded,
            certificate_names_the_node: certificate.names_the_node,
            unreached_for_ms: millis(node.unreached_for()),
            version: VERSION.into(),
            node_id: node.id().bytes(),
            name: name.clone(),
            address: address.to_string(),
            gcs_ip: gcs_ip.to_string(),
            tls: *tls,
            report,
        };
        let sent_at = process::time_since_boot();
        let standing = self.gcs.call_within(JOIN_DEADLINE, membership::REGISTER, &request).await?;
        if standing.protocol != NODE_PROTOCOL {
            let status = self.gcs.call_within(DEADLINE, cluster::GET_STATUS, &GetStatusRequest {}).await?;
            return Err(Status::failed_precondition(mismatch([
                (VERSION, NODE_PROTOCOL),
                (&status.version, standing.protocol),
            ])));
        }
        if standing.is_copy {
            node.lineage.lock().disown_predecessors(node.secret());
        }
        node.on_standing(standing);
        let standing = node.standing.borrow().clone();
        match standing.state() {
            State::Unspecified => return Err(Status::unavailable("it is of another cluster")),
            State::Member => {
                node.lineage.lock().on_joined(node.secret(), &standing.cluster_id);
                node.renew_permit(sent_at);
            }
            State::Dead | State::Removed => {}
        }
        Ok(())
    }

    /// Sends news at once, other changes once a period, and a sign of life at least once an idle period. It is started anew for
    /// each generation, which is how a restarted GCS gets a whole report.
    async fn push(&self, node: &Node, reporting: Reporting) {
        let [period, idle_period] =
            [reporting.period_ms, reporting.idle_period_ms].map(|ms| Duration::from_millis(ms.max(1)));
        let mut has_news = node.has_news.subscribe();
        let mut acknowledged = 0;
        let mut last_sent = Instant::now();
        let mut failures = 0;
        // Nodes that were all told at once should not all push at once.
        sleep(period.mul_f64(fastrand::f64())).await;
        loop {
            let report = node.report_unless(acknowledged);
            if report.is_some() || last_sent.elapsed() + period > idle_period {
                let version = report.as_ref().map_or(acknowledged, |report| report.version);
                let request =
                    PushResourceReportRequest { node_id: node.id().bytes(), secret: node.secret().bytes(), report };
                last_sent = Instant::now();
                let sent_at = process::time_since_boot();
                match self.gcs.call_within(DEADLINE, membership::PUSH_RESOURCE_REPORT, &request).await {
                    Ok(standing) => {
                        acknowledged = version;
                        failures = 0;
                        if standing.state() == State::Member {
                            node.renew_permit(sent_at);
                        }
                        node.on_standing(standing);
                    }
                    Err(status) if self.is_dismissal(node, &status).await => {}
                    Err(_) => {
                        failures += 1;
                        node.on_gcs_away();
                    }
                }
            }
            if failures == 0 {
                let _ = tokio::time::timeout(period, has_news.wait_for(|has_news| *has_news)).await;
            } else {
                sleep(jittered(backoff(period, failures, idle_period))).await;
            }
        }
    }

    /// A node that is polled does nothing. One that is not asks whether it has been declared dead, less and less
    /// often, since the GCS may simply be busy.
    async fn await_polls(&self, node: &Node, reporting: Reporting) {
        let idle_period = Duration::from_millis(reporting.idle_period_ms.max(1));
        let mut asked = 0;
        loop {
            // The GCS's connection to the raylet is the only one that lasts.
            self.gcs.disconnect();
            let least = || Duration::from_millis(node.check_in_after_ms.load(Relaxed).into());
            sleep(jittered(backoff(idle_period, asked, LONGEST_PAUSE.max(3 * idle_period)).max(least()))).await;
            let quiet = least().max(3 * idle_period);
            if node.last_called.lock().is_some_and(|called| Time::now() - called < quiet) {
                asked = 0;
                continue;
            }
            asked += 1;
            node.on_gcs_away();
            match self.gcs.call_within(DEADLINE, membership::CHECK_IN, &identity(node)).await {
                Ok(standing) => node.on_standing(standing),
                Err(status) if self.is_dismissal(node, &status).await => {}
                Err(status) if asked == 1 => tracing::warn!(cause = status.message(), "the GCS is away; work goes on"),
                Err(_) => {}
            }
        }
    }
}

fn identity(node: &Node) -> NodeIdentity {
    NodeIdentity { node_id: node.id().bytes(), secret: node.secret().bytes() }
}

fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.75 + fastrand::f64() / 2.0)
}
