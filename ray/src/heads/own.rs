//! The head that started this GCS, and what the leader has made of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use muster_common::rpc::{self, Channel, Dialer};
use muster_common::{Address, Time, files};
use muster_proto::heads::{ActivateRequest, Kept, OfferRequest, Verdict, heads};
use muster_proto::ray::GcsNodeInfo;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::health::raylet_is_serving;
use crate::ids::NodeId;
use crate::wire::encoded;

const OFFER_PERIOD: Duration = Duration::from_millis(500);
const DEADLINE: Duration = Duration::from_secs(10);
/// `ray start` has given up on its raylet by then, and another head must be free to found the cluster.
const LONGEST_START: Duration = Duration::from_secs(120);
const MAX_SUBSCRIPTIONS: usize = 1024;

pub struct OwnHead {
    node: NodeId,
    /// To this GCS's own port, which leads to the leader.
    gcs: Channel,
    to_raylet: Dialer,
    /// Its session's name, and when it began, if Ray has only just started this GCS.
    start: Option<(String, Time)>,
    /// `None` until the leader has answered.
    verdict: watch::Sender<Option<Verdict>>,
    kept: Mutex<Kept>,
    kept_in: PathBuf,
    /// So that verdicts are taken in the order in which they were made.
    offering: tokio::sync::Mutex<()>,
}

impl OwnHead {
    pub fn new(
        node: NodeId,
        gcs: Channel,
        to_raylet: Dialer,
        starting_session: Option<String>,
        kept_in: PathBuf,
    ) -> anyhow::Result<Arc<Self>> {
        let kept = match std::fs::read(&kept_in) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Kept::default()),
            read => read.map_err(anyhow::Error::from).and_then(|bytes| Ok(Kept::decode(&*bytes)?)),
        };
        Ok(Arc::new(Self {
            node,
            gcs,
            to_raylet,
            start: starting_session.map(|session| (session, Time::now())),
            verdict: watch::Sender::new(None),
            kept: Mutex::new(kept.with_context(|| format!("cannot read {}", kept_in.display()))?),
            kept_in,
            offering: tokio::sync::Mutex::default(),
        }))
    }

    pub fn verdict(&self) -> Option<Verdict> {
        *self.verdict.borrow()
    }

    /// Resolves once there is a verdict that `is_awaited`.
    pub async fn await_verdict(&self, is_awaited: impl Fn(Verdict) -> bool) -> Verdict {
        let mut verdicts = self.verdict.subscribe();
        let verdict = verdicts.wait_for(|verdict| verdict.is_some_and(&is_awaited)).await;
        verdict.ok().and_then(|verdict| *verdict).expect("this holds the sender")
    }

    /// `None` until its raylet has asked to register.
    pub fn node_info(&self) -> Option<GcsNodeInfo> {
        let info = self.kept.lock().node_info.clone();
        if info.is_empty() { None } else { GcsNodeInfo::decode(info).ok() }
    }

    /// The raylet asks once, and never again.
    pub async fn register(&self, info: &GcsNodeInfo) -> Result<(), Status> {
        let node_info = encoded(info);
        self.keep(|kept| {
            kept.node_info = node_info.clone();
            Ok(())
        })?;
        self.offer(node_info).await.map_err(|status| rpc::unavailable(status.message()))
    }

    /// Ray's Python clients subscribe only once.
    pub fn subscribe(&self, request: Bytes) -> Result<(), Status> {
        self.keep(|kept| {
            if kept.subscriptions.len() == MAX_SUBSCRIPTIONS || self.verdict() == Some(Verdict::Registered) {
                return Err(rpc::unavailable("the GCS cannot take a subscription just now"));
            }
            kept.subscriptions.push(request);
            Ok(())
        })
    }

    /// Returns once the head is no longer passive.
    pub async fn keep_offering(self: Arc<Self>) {
        while self.verdict() != Some(Verdict::Registered) {
            if let Err(status) = self.offer(self.info_of_live_raylet().await).await {
                tracing::debug!(cause = status.message(), "the leader has not heard this head's offer");
            }
            let _ = tokio::time::timeout(OFFER_PERIOD, self.await_verdict(|it| it == Verdict::Registered)).await;
        }
        let subscriptions = self.kept.lock().subscriptions.clone();
        let request = ActivateRequest { node_id: self.node.bytes(), subscriptions };
        while self.gcs.call_within(DEADLINE, heads::ACTIVATE, &request).await.is_err() {
            tokio::time::sleep(OFFER_PERIOD).await;
        }
        // The cluster forgets a dead node in the end, and must not then be offered it again.
        let _ = std::fs::remove_file(&self.kept_in);
    }

    async fn offer(&self, node_info: Bytes) -> Result<(), Status> {
        let _one_at_a_time = self.offering.lock().await;
        let is_passive = self.verdict() == Some(Verdict::StandBy);
        let start = self.start.as_ref().filter(|(_, began)| !is_passive && Time::now() < *began + LONGEST_START);
        let request = OfferRequest {
            address: self.gcs.address().to_string(),
            node_id: self.node.bytes(),
            node_info,
            starting_session: start.map(|(session, _)| session.clone()),
        };
        let verdict = match self.gcs.call_within(DEADLINE, heads::OFFER, &request).await {
            Ok(reply) => reply.verdict(),
            // A leader of release 0.2.0, whose own head is the active one.
            Err(status) if status.code() == Code::Unimplemented => Verdict::StandBy,
            Err(status) => return Err(status),
        };
        if self.verdict.send_replace(Some(verdict)) != Some(verdict) {
            match verdict {
                Verdict::StandBy => tracing::info!("this head stands by"),
                Verdict::Found => tracing::info!("this head starts the cluster"),
                Verdict::Registered => {
                    tracing::info!(node = %self.node, "this head is registered, and no longer passive")
                }
            }
        }
        Ok(())
    }

    /// Empty if it is not there, so that a head whose raylet has died neither takes over nor counts as a standby.
    async fn info_of_live_raylet(&self) -> Bytes {
        let Some(info) = self.node_info() else { return Bytes::new() };
        let Ok(address) = Address::new(&info.node_manager_address, info.node_manager_port as u16) else {
            return Bytes::new();
        };
        match raylet_is_serving(&self.to_raylet.channel(address), self.node, DEADLINE).await {
            Ok(true) => encoded(&info),
            _ => Bytes::new(),
        }
    }

    fn keep(&self, change: impl FnOnce(&mut Kept) -> Result<(), Status>) -> Result<(), Status> {
        let kept = &mut *self.kept.lock();
        change(kept)?;
        if let Err(error) = files::write_private(&self.kept_in, &kept.encode_to_vec()) {
            tracing::warn!(%error, file = %self.kept_in.display(), "this head cannot stand by once its GCS restarts");
        }
        Ok(())
    }
}
