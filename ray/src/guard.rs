//! Who may call a GCS that Ray started: whoever Ray's settings let in.

use std::net::IpAddr;

use http::HeaderMap;
use http::header::{AUTHORIZATION, HOST};
use muster_common::rpc::{Authenticator, REALM_HEADER};
use muster_common::{Address, Token};
use muster_gcs::PageAuthenticator;
use tonic::Status;

use crate::ids::ClusterId;

// Ray's clients look for these words.
const BAD_TOKEN: &str = "InvalidAuthToken: Authentication token is missing or incorrect";
const WRONG_CLUSTER: &str =
    "WrongClusterID: the client belongs to another cluster, or to this one before it lost its state";

pub struct RayGuard {
    /// `None` with authentication disabled.
    token: Option<PageAuthenticator>,
    /// In hex. `None` if it is not checked.
    cluster_id: Option<String>,
}

impl RayGuard {
    pub fn new(token: Option<Token>, cluster_id: Option<ClusterId>) -> Self {
        Self { token: token.map(PageAuthenticator::new), cluster_id: cluster_id.map(|id| id.to_string()) }
    }

    fn check_without_token(path: &str, headers: &HeaderMap) -> Result<(), Status> {
        if path.starts_with("/ray.") && headers.contains_key(AUTHORIZATION) {
            return Err(Status::unauthenticated(format!(
                "{BAD_TOKEN}: this cluster has token authentication disabled"
            )));
        }
        // A listing runs nothing, and is empty anyway.
        if (path.starts_with("/muster.v1.Runs/") && !path.ends_with("/ListRuns"))
            || path.starts_with("/muster.v1.Membership/")
        {
            return Err(Status::permission_denied(
                "Ray's authentication is disabled, so this GCS runs no commands and takes no Muster raylets",
            ));
        }
        // Another site could otherwise point its own name at this address, and read the page's data as its own.
        let host = headers.get(HOST).and_then(|host| Address::parse_or_port(host.to_str().ok()?, 0).ok());
        if PageAuthenticator::is_page_data(path)
            && host.is_some_and(|host| host.host() != "localhost" && host.host().parse::<IpAddr>().is_err())
        {
            return Err(Status::unauthenticated(
                "with Ray's authentication disabled, open this page by IP address or as localhost",
            ));
        }
        Ok(())
    }
}

impl Authenticator for RayGuard {
    fn is_public(&self, path: &str) -> bool {
        path == "/healthz" || path.starts_with("/grpc.health.") || PageAuthenticator::is_asset(path)
    }

    fn tokens(&self) -> Vec<Token> {
        self.token.iter().flat_map(Authenticator::tokens).collect()
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<(), Status> {
        match &self.token {
            Some(token) => token.check(path, headers).map_err(|_| {
                let mut refusal = Status::unauthenticated(BAD_TOKEN);
                refusal.metadata_mut().insert(REALM_HEADER, tonic::metadata::MetadataValue::from_static("ray"));
                refusal
            })?,
            None => Self::check_without_token(path, headers)?,
        }
        let Some((ours, theirs)) = self.cluster_id.as_ref().zip(headers.get("ray_cluster_id")) else { return Ok(()) };
        // A client asks for the id only while it has none, which it says with the nil id.
        let is_expected = if path.ends_with("/GetClusterId") {
            theirs.as_bytes().iter().all(|digit| *digit == b'f')
        } else {
            theirs == ours
        };
        if is_expected { Ok(()) } else { Err(Status::unauthenticated(WRONG_CLUSTER)) }
    }
}
