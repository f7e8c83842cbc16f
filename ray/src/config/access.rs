//! Ray's settings for who may call the GCS, and how it reaches Redis.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use muster_common::tls::{RedisTls, TlsFiles};
use muster_common::{Address, Token};

use super::{Source, Variables};
use crate::Release;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PROJECTED_TOKEN: &str = "/var/run/secrets/ray.io/serviceaccount/token";

#[derive(Clone)]
pub enum Auth {
    Disabled,
    Token,
    /// A caller may also show any token that Kubernetes vouches for.
    Kubernetes(Box<KubernetesAuth>),
}

#[derive(Clone)]
pub struct KubernetesAuth {
    pub api_server: Address,
    pub authority: PathBuf,
    /// What the GCS shows to the API server.
    pub account_token: PathBuf,
    /// What it shows to Ray's processes, unless the cluster has a token. Kubernetes replaces the file before it expires.
    pub own_token: PathBuf,
    /// What a caller must be allowed to do to the RayCluster of this name and namespace.
    pub verb: &'static str,
    pub cluster: String,
    pub namespace: String,
}

#[derive(Clone)]
pub struct RedisConfig {
    pub namespace: String,
    pub tls: RedisTls,
    /// How long to wait at start for a Redis that is not up yet.
    pub patience: Duration,
}

impl Auth {
    pub(super) fn read(source: &Source, variables: &Variables, release: Release) -> anyhow::Result<Self> {
        let has_mode = release.has_kubernetes_auth_mode();
        let asks_kubernetes = match source.word("AUTH_MODE").as_deref() {
            Some("disabled") => return Ok(Self::Disabled),
            None if !release.requires_token_by_default() => return Ok(Self::Disabled),
            None | Some("token") => !has_mode && source.flag("ENABLE_K8S_TOKEN_AUTH", false),
            Some("k8s") if has_mode => true,
            Some(other) => bail!("Ray {release} has no RAY_AUTH_MODE={other}: use token or disabled"),
        };
        if !asks_kubernetes {
            return Ok(Self::Token);
        }
        let required =
            |name: &str| variables.get(name).with_context(|| format!("checking tokens with Kubernetes needs {name}"));
        let port = required("KUBERNETES_SERVICE_PORT")?.parse().context("KUBERNETES_SERVICE_PORT is not a port")?;
        let account_token = Path::new(SERVICE_ACCOUNT).join("token");
        Ok(Self::Kubernetes(Box::new(KubernetesAuth {
            api_server: Address::new(required("KUBERNETES_SERVICE_HOST")?, port)?,
            authority: Path::new(SERVICE_ACCOUNT).join("ca.crt"),
            own_token: if has_mode { account_token.clone() } else { PROJECTED_TOKEN.into() },
            account_token,
            verb: if has_mode { "ray-user" } else { "ray:write" },
            cluster: required("RAY_CLUSTER_NAME")?.clone(),
            namespace: required("RAY_CLUSTER_NAMESPACE")?.clone(),
        })))
    }

    /// The cluster's own token. With Kubernetes it need not have one.
    pub fn token(&self, variables: &Variables) -> anyhow::Result<Option<Token>> {
        let find = || Token::of_ray(|name| variables.get(name).cloned());
        match self {
            Self::Disabled => Ok(None),
            Self::Kubernetes(_) => find(),
            Self::Token => find()?.map(Some).context(
                "token authentication is on, but RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH and ~/.ray/auth_token hold no token",
            ),
        }
    }
}

impl RedisConfig {
    pub(super) fn read(source: &Source) -> anyhow::Result<Self> {
        let (file, directory) = (source.path("REDIS_CA_CERT"), source.path("REDIS_CA_PATH"));
        let tls = RedisTls {
            ignores_name: file.is_some() || directory.is_some(),
            authority_file: file,
            authority_directory: directory,
            server_name: source.text("REDIS_SERVER_NAME"),
            identity: source.path("REDIS_CLIENT_CERT").zip(source.path("REDIS_CLIENT_KEY")),
        };
        let retries = source.count("redis_db_connect_retries", 120)? as u32;
        Ok(Self {
            namespace: source.text("external_storage_namespace").unwrap_or_else(|| "default".into()),
            tls,
            patience: source.millis("redis_db_connect_wait_milliseconds", 500)?.saturating_mul(retries),
        })
    }
}

pub(super) fn read_tls(source: &Source) -> anyhow::Result<Option<TlsFiles>> {
    if !source.flag("USE_TLS", false) {
        return Ok(None);
    }
    let required = |name: &str| source.path(name).with_context(|| format!("RAY_USE_TLS needs RAY_{name}"));
    let identity = Some((required("TLS_SERVER_CERT")?, required("TLS_SERVER_KEY")?));
    Ok(Some(TlsFiles { authority: required("TLS_CA_CERT")?, identity, mutual: true }))
}
