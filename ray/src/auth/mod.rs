//! Who may call a GCS that Ray started: whoever Ray's settings let in.

mod kubernetes;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderValue};
use muster_common::rate::RateLimit;
use muster_common::rpc::{Admission, Authenticator, Caller, REALM_HEADER, TokenAuthenticator};
use muster_common::tls::Proof;
use muster_common::{Address, Time, Token, TokenFile, text};
use muster_gcs::is_console_data;
use parking_lot::Mutex;
use tonic::Status;

use self::kubernetes::Reviewer;
use crate::config::Auth;
use crate::ids::ClusterId;

// Ray's clients look for these words.
const BAD_TOKEN: &str = "InvalidAuthToken: Authentication token is missing or incorrect";
const WRONG_CLUSTER: &str =
    "WrongClusterID: the client belongs to another cluster, or to this one before it lost its state";

pub struct RayAuthenticator {
    /// `None` if the cluster has no token of its own.
    token: Option<TokenAuthenticator>,
    reviewer: Option<Arc<Reviewer>>,
    /// What Kubernetes has given this GCS to show, where the cluster has no token.
    pub own_token: Option<Arc<TokenFile>>,
    /// In hex. Unset if it is not checked, or while this GCS leaves that to the leader.
    cluster_id: OnceLock<String>,
    refusals_logged: Mutex<RateLimit>,
}

impl RayAuthenticator {
    pub fn new(auth: &Auth, token: Option<Token>) -> anyhow::Result<Self> {
        let kubernetes = if let Auth::Kubernetes(config) = auth { Some(&**config) } else { None };
        let own_token = match (kubernetes, &token) {
            (Some(config), None) => Some(Arc::new(TokenFile::open(config.own_token.clone())?)),
            _ => None,
        };
        Ok(Self {
            token: token.map(TokenAuthenticator),
            reviewer: kubernetes.cloned().map(Reviewer::new).transpose()?,
            own_token,
            cluster_id: OnceLock::new(),
            refusals_logged: Mutex::new(RateLimit::new(1, 100)),
        })
    }

    pub fn require_cluster(&self, id: ClusterId) {
        self.cluster_id.get_or_init(|| id.to_string());
    }

    /// A raylet that is refused exits, and takes its work with it. This is the only trace of why on the GCS's side.
    fn log_wrong_cluster(&self, method: &str, ours: &str, theirs: &HeaderValue) {
        let mut limit = self.refusals_logged.lock();
        if limit.allows(Time::now()) {
            let unlogged = limit.take_dropped();
            drop(limit);
            let theirs = text::clipped(theirs.to_str().unwrap_or("not text"), 100);
            let method = text::clipped(method, 200);
            tracing::warn!(
                method,
                their_cluster = theirs,
                cluster = ours,
                unlogged,
                "refused a raylet or client of another cluster; if it should belong here, this GCS has the wrong store"
            );
        }
    }

    fn check_token(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        if let Some(Ok(admission)) = self.token.as_ref().map(|token| token.check(path, headers)) {
            return Ok(admission);
        }
        // A listing runs nothing, and is empty anyway.
        let is_for_commands = path.starts_with("/muster.v1.Membership/")
            || path.starts_with("/muster.v1.Tokens/")
            || (path.starts_with("/muster.v1.Runs/") && !path.ends_with("/ListRuns"));
        if is_for_commands && self.token.is_none() {
            let cause =
                if self.reviewer.is_some() { "the cluster has no token" } else { "Ray's authentication is disabled" };
            return Err(Status::permission_denied(format!(
                "{cause}, so this GCS runs no commands, makes no tokens and takes no Muster raylets; for Ray's own work, \
                 use `ray job` and `ray logs`"
            )));
        }
        match (&self.reviewer, &self.token) {
            (Some(reviewer), _) => {
                reviewer.check(headers.get(AUTHORIZATION).and_then(Token::in_header).ok_or_else(bad_token)?)
            }
            (None, Some(_)) => Err(bad_token()),
            (None, None) => Self::check_without_token(path, headers).map(|()| Admission::Granted(Caller::Cluster)),
        }
    }

    fn check_without_token(path: &str, headers: &HeaderMap) -> Result<(), Status> {
        if path.starts_with("/ray.") && headers.contains_key(AUTHORIZATION) {
            return Err(Status::unauthenticated(format!(
                "{BAD_TOKEN}: this cluster has token authentication disabled"
            )));
        }
        // Another site could otherwise point its own name at this address, and read the console's data as its own.
        let host = headers.get(HOST).and_then(|host| Address::parse_or_port(host.to_str().ok()?, 0).ok());
        if is_console_data(path)
            && host.is_some_and(|host| host.host() != "localhost" && host.host().parse::<IpAddr>().is_err())
        {
            return Err(Status::unauthenticated(
                "with Ray's authentication disabled, open this page by IP address or as localhost",
            ));
        }
        Ok(())
    }
}

fn bad_token() -> Status {
    let mut refusal = Status::unauthenticated(BAD_TOKEN);
    refusal.metadata_mut().insert(REALM_HEADER, tonic::metadata::MetadataValue::from_static("ray"));
    refusal
}

impl Authenticator for RayAuthenticator {
    fn is_public(&self, path: &str) -> bool {
        path == "/healthz" || path.starts_with("/grpc.health.")
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        let of_cluster = self.token.as_ref().and_then(|token| token.proof(name));
        of_cluster.or_else(|| self.own_token.as_ref()?.current().proof(name))
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        let admission = self.check_token(path, headers)?;
        let Some((ours, theirs)) = self.cluster_id.get().zip(headers.get("ray_cluster_id")) else {
            return Ok(admission);
        };
        // A client asks for the id only while it has none, which it says with the nil id.
        let is_nil = theirs.as_bytes().iter().all(|digit| *digit == b'f');
        let is_expected = if path.ends_with("/GetClusterId") { is_nil } else { theirs == ours };
        if is_expected {
            return Ok(admission);
        }
        if theirs != ours && !is_nil {
            self.log_wrong_cluster(path, ours, theirs);
        }
        Err(Status::unauthenticated(WRONG_CLUSTER))
    }
}
