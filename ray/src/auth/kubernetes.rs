//! Asking Kubernetes whose a token is, and whether they may use this RayCluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use muster_common::rpc::{self, Admission, Caller, Channel, Dialer};
use muster_common::tls::{Tls, TlsFiles};
use muster_common::{Time, Token, TokenFile};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tonic::Status;
use tonic::body::Body;

use crate::config::KubernetesAuth;

/// As in stock. It is how long a token that has been revoked goes on working.
const TRUST_FOR: Duration = Duration::from_secs(300);
/// So that a client that retries with a bad token does not load the API server.
const REFUSE_FOR: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_TRUSTED: usize = 100_000;
/// Of tokens that are being reviewed, or were just refused. Anyone can make these.
const MAX_DOUBTFUL: usize = 1024;
const MAX_REPLY_BYTES: usize = 1 << 20;

type Review = Shared<BoxFuture<'static, Result<Caller, Status>>>;

pub struct Reviewer {
    config: KubernetesAuth,
    api_server: Channel,
    account_token: TokenFile,
    verdicts: Mutex<Verdicts>,
}

/// By the token's digest, with when each ends.
#[derive(Default)]
struct Verdicts {
    trusted: HashMap<[u8; 32], Time>,
    doubtful: HashMap<[u8; 32], (Review, Time)>,
}

impl Reviewer {
    pub fn new(config: KubernetesAuth) -> anyhow::Result<Arc<Self>> {
        let tls = Tls::from_files(TlsFiles { authority: config.authority.clone(), identity: None, mutual: false })?;
        let api_server = Dialer { tls: Some(tls), ..Dialer::default() }.channel(config.api_server.clone());
        let account_token = TokenFile::open(config.account_token.clone())?;
        Ok(Arc::new(Self { config, api_server, account_token, verdicts: Mutex::default() }))
    }

    /// Calls that show the same token share one review.
    pub fn check(self: &Arc<Self>, token: Token) -> Result<Admission, Status> {
        let (digest, now) = (token.digest(), Time::now());
        let Verdicts { trusted, doubtful } = &mut *self.verdicts.lock();
        if trusted.get(&digest).is_some_and(|until| now < *until) {
            return Ok(Admission::Granted(Caller::Cluster));
        }
        doubtful.retain(|_, (_, until)| now < *until);
        if doubtful.len() >= MAX_DOUBTFUL && !doubtful.contains_key(&digest) {
            return Err(rpc::unavailable("too many tokens are being checked with Kubernetes"));
        }
        let begin = || (self.clone().review(token).boxed().shared(), now + DEADLINE);
        Ok(Admission::Pending(doubtful.entry(digest).or_insert_with(begin).0.clone().boxed()))
    }

    async fn review(self: Arc<Self>, token: Token) -> Result<Caller, Status> {
        let answer = tokio::time::timeout(DEADLINE, self.is_allowed(&token)).await;
        let answer = answer.context("no answer in time").flatten();
        let (digest, now) = (token.digest(), Time::now());
        let Verdicts { trusted, doubtful } = &mut *self.verdicts.lock();
        doubtful.entry(digest).and_modify(|(_, until)| *until = now + REFUSE_FOR);
        match answer {
            Ok(true) => {
                trusted.retain(|_, until| now < *until);
                if trusted.len() < MAX_TRUSTED {
                    trusted.insert(digest, now + TRUST_FOR);
                }
                Ok(Caller::Cluster)
            }
            Ok(false) => Err(super::bad_token()),
            // Ray's processes retry this, whereas a refusal would end them.
            Err(error) => {
                self.api_server.disconnect();
                Err(rpc::unavailable(format!("cannot check the token with Kubernetes: {error:#}")))
            }
        }
    }

    async fn is_allowed(&self, token: &Token) -> anyhow::Result<bool> {
        let identity = self.create("authentication.k8s.io", "TokenReview", json!({"token": token.secret()})).await?;
        if identity["authenticated"] != true {
            return Ok(false);
        }
        let (KubernetesAuth { verb, cluster, namespace, .. }, user) = (&self.config, &identity["user"]);
        let request = json!({
            "user": user["username"],
            "uid": user["uid"],
            "groups": user["groups"],
            "extra": user["extra"],
            "resourceAttributes":
                {"group": "ray.io", "resource": "rayclusters", "name": cluster, "namespace": namespace, "verb": verb},
        });
        Ok(self.create("authorization.k8s.io", "SubjectAccessReview", request).await?["allowed"] == true)
    }

    /// Returns the new object's status.
    async fn create(&self, group: &str, kind: &str, spec: Value) -> anyhow::Result<Value> {
        let object = json!({"apiVersion": format!("{group}/v1"), "kind": kind, "spec": spec});
        let request = http::Request::post(format!("/apis/{group}/v1/{}s", kind.to_lowercase()))
            .header(AUTHORIZATION, self.account_token.current().header())
            .header(CONTENT_TYPE, "application/json")
            .body(Body::new(object.to_string()))?;
        let response =
            self.api_server.relay(request).await.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
        let code = response.status();
        let body = axum::body::to_bytes(axum::body::Body::new(response.into_body()), MAX_REPLY_BYTES).await?;
        let mut reply: Value = serde_json::from_slice(&body).with_context(|| format!("{code} for a {kind}"))?;
        ensure!(code.is_success(), "{code} for a {kind}: {}", reply["message"]);
        Ok(reply.get_mut("status").map(Value::take).unwrap_or_default())
    }
}
