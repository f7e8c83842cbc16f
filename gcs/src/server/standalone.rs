//! A GCS that an operator starts, as opposed to one that Ray does.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use muster_common::address::is_loopback;
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::security::Security;
use muster_common::tls::{Authority, Pin, RAYLET_NAME, Tls};
use muster_common::{Address, Token, files, process};

use crate::nodes::reports::MAX_REPORT_BYTES;
use crate::store::{Contents, Journal, META, Write};
use crate::{Core, Gcs, PageAuthenticator, Settings};

/// Has its store and its port, and is ready to serve.
pub struct Standalone {
    gcs: Arc<Gcs>,
    listener: Listener,
    pub token: Token,
    /// `None` with the operator's own certificate.
    pub pin: Option<Pin>,
}

impl Standalone {
    pub async fn start(settings: &Settings, security: &Security) -> anyhow::Result<Self> {
        // Whatever can fail comes before the store, since opening Redis takes it from the GCS that has it.
        settings.raylet_policy()?;
        let store = settings.store.location()?;
        let own_tls = security.own_tls()?;
        ensure!(
            own_tls.is_none() || security.tls_cert.is_some(),
            "with --tls-ca the GCS needs --tls-cert and --tls-key"
        );
        let mut listener = Listener::bind(&settings.listen).await?;
        let token = security.token_or_new()?;
        let secure = |core: &Core, contents: &Contents| match &own_tls {
            Some(tls) => Ok((tls.clone(), None)),
            None => {
                let authority = authority(&core.journal, contents)?;
                anyhow::Ok((certify_self(&authority, settings, listener.address)?, Some(authority)))
            }
        };
        let (core, contents) = Core::open(settings, &store, |core, contents| secure(&core, contents).map(drop))?;

        let (tls, authority) = secure(&core, &contents)?;
        let plaintext = Plaintext::from_flag(security.plaintext);
        let pin = authority.as_ref().map(|authority| authority.pin);
        listener.tls = Some(tls.clone());
        listener.plaintext = plaintext;
        let dialer = Dialer { token: Some(token.clone()), tls: Some(tls), plaintext, reply_limit: MAX_REPORT_BYTES };
        let gcs = Gcs::start(core, settings, dialer, authority, None, contents).await?;
        Ok(Self { gcs, listener, token, pin })
    }

    pub fn bound(&self) -> SocketAddr {
        self.listener.address
    }

    /// Where the store is, and whether this start began a new cluster in it.
    pub fn describe_store(&self) -> String {
        let location = self.gcs.core.journal.status().location;
        if self.gcs.core.store_was_empty { format!("{location}, which was empty") } else { location }
    }

    /// How a process on this machine reaches the GCS.
    pub fn local_address(&self) -> Address {
        match self.bound() {
            SocketAddr::V4(bound) if bound.ip().is_unspecified() => {
                SocketAddr::from(([127, 0, 0, 1], bound.port())).into()
            }
            SocketAddr::V6(bound) if bound.ip().is_unspecified() => {
                SocketAddr::from((std::net::Ipv6Addr::LOCALHOST, bound.port())).into()
            }
            bound => bound.into(),
        }
    }

    /// What to type on another machine. `None` if none can reach this GCS.
    pub fn join_command(&self) -> Option<String> {
        let bound = self.bound();
        if is_loopback(&bound) {
            return None;
        }
        let address = if bound.ip().is_unspecified() {
            format!("{}:{}", process::host_name(), bound.port())
        } else {
            bound.to_string()
        };
        let trust = match self.pin {
            _ if self.listener.plaintext == Plaintext::Anywhere => "--plaintext".into(),
            Some(pin) => format!("--pin {pin}"),
            None => "--tls-ca CA --tls-cert CERT --tls-key KEY".into(),
        };
        Some(format!("raylet --gcs {address} {trust}"))
    }

    pub async fn serve(self, stop: impl Future) -> anyhow::Result<()> {
        let routes = self.gcs.routes();
        self.gcs.serve(self.listener, routes, Arc::new(PageAuthenticator::new(self.token)), stop).await
    }
}

/// Kept in the store, so that the pin outlives this machine and comes back with a backup.
fn authority(journal: &Journal, contents: &Contents) -> anyhow::Result<Authority> {
    const CERTIFICATE: &str = "authority_certificate";
    const KEY: &str = "authority_key";
    if let Some((certificate, key)) = contents.text(META, CERTIFICATE).zip(contents.text(META, KEY)) {
        return Authority::from_pem(certificate, key).context("the stored certificate authority is damaged");
    }
    let (certificate, key) = Authority::generate()?;
    let authority = Authority::from_pem(&certificate, &key)?;
    journal.submit(vec![Write::put(META, CERTIFICATE, certificate), Write::put(META, KEY, key)], || ());
    Ok(authority)
}

/// Off loopback, this leaves the authority's certificate where other clients can be given it.
fn certify_self(authority: &Authority, settings: &Settings, bound: SocketAddr) -> anyhow::Result<Arc<Tls>> {
    let tls = Tls::pinned(authority.pin, RAYLET_NAME);
    tls.serve_as(authority.gcs_identity(own_names(&settings.listen, bound))?)?;
    if !is_loopback(&bound) {
        let path = settings.store.directory().join("ca.crt");
        files::write_private(&path, authority.certificate_pem.as_bytes())
            .with_context(|| format!("cannot write {} (see --data-dir)", path.display()))?;
    }
    Ok(tls)
}

/// What a browser, or another client that checks the host that it dialled, may know this GCS by.
fn own_names(listen: &Address, bound: SocketAddr) -> Vec<String> {
    let mut names = vec![process::host_name(), listen.host().to_owned(), "localhost".into(), bound.ip().to_string()];
    if bound.ip().is_unspecified() {
        names.extend(if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().to_string()));
    }
    names.retain(|name| name.is_ascii());
    names.sort();
    names.dedup();
    names
}
