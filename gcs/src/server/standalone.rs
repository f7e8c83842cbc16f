//! A GCS that an operator starts, as opposed to one that Ray does.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use muster_common::address::is_loopback;
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::security::Security;
use muster_common::tls::{Authority, Pin, RAYLET_NAME, Tls};
use muster_common::{Address, Addresses, Token, files, process};

use crate::nodes::reports::MAX_REPORT_BYTES;
use crate::store::group::Preference;
use crate::store::{Contents, Election, Journal, META, Write};
use crate::{Core, Departure, Front, Gcs, PageAuthenticator, Settings};

const CERTIFICATE_KEY: &str = "authority_certificate";
const PRIVATE_KEY: &str = "authority_key";

/// Has its store and its port, and is ready to serve.
pub struct Standalone {
    gcs: Arc<Gcs>,
    front: Arc<Front>,
    bound: SocketAddr,
    plaintext: Plaintext,
    members: Option<Addresses>,
    pub token: Token,
    /// `None` with the operator's own certificate.
    pub pin: Option<Pin>,
}

impl Standalone {
    /// Where it shares its store, it follows until it leads. `None` if `stop` resolves first.
    pub async fn start(settings: &Settings, security: &Security, stop: impl Future) -> anyhow::Result<Option<Self>> {
        settings.raylet_policy()?;
        let store = settings.store.location()?;
        let own_tls = security.own_tls()?;
        ensure!(
            own_tls.is_none() || security.tls_cert.is_some(),
            "with --tls-ca the GCS needs --tls-cert and --tls-key"
        );
        let mut listener = Listener::bind(&settings.listen).await?;
        let bound = listener.address;
        check_reachable(settings, bound).await?;
        let token = security.token_or_new()?;
        let plaintext = Plaintext::from_flag(security.plaintext);
        let serving_tls = own_tls.clone().unwrap_or_else(Tls::awaiting_identity);
        (listener.tls, listener.plaintext) = (Some(serving_tls.clone()), plaintext);
        let certifier = own_tls.is_none().then(|| Certifier { tls: serving_tls, settings: settings.clone(), bound });

        let address = settings.advertise_gcs.clone().map_or_else(|| public_address(bound), Ok)?;
        let check_authority = |_, contents: &mut Contents| stored_authority(&contents.table(META)).map(drop);
        let election =
            Core::election(settings, &store, &address, (Some(&token), Preference::NotRays), check_authority)?;
        let front = Front::new(election.clone(), Dialer::between_members(token.clone()));
        let authenticator = Arc::new(PageAuthenticator::new(token.clone()));
        let (journal, mut contents, unopened) = match election {
            Some(election) => {
                front.listen(listener, authenticator.clone());
                tracing::info!(address = %bound, %store, "the GCS is listening, and stands by until it leads");
                let won = tokio::select! {
                    won = front.stand_by(stop) => won?,
                    error = certify_as_follower(certifier.as_ref(), &*election) => return Err(error),
                };
                let Some((journal, contents)) = won else { return Ok(None) };
                (journal, contents, None)
            }
            None => {
                let (journal, contents) = store.open(|_| Ok(()))?;
                (journal, contents, Some(listener))
            }
        };

        let core = Core::new(settings, journal, &mut contents)?;
        let authority = certifier.map(|it| it.certify_as_leader(&core.journal, &contents)).transpose()?;
        let pin = authority.as_ref().map(|authority| authority.pin);
        let tls = own_tls.or(pin.map(|pin| Tls::pinned(pin, RAYLET_NAME)));
        let dialer =
            Dialer { token: Some(token.clone()), tls, plaintext, reply_limit: MAX_REPORT_BYTES, ..Dialer::default() };
        let gcs = Gcs::start(core, settings, (&front, address), dialer, authority, None, contents).await?;
        if let Some(listener) = unopened {
            front.listen(listener, authenticator);
        }
        Ok(Some(Self { gcs, front, bound, plaintext, members: settings.members.clone(), token, pin }))
    }

    pub fn bound(&self) -> SocketAddr {
        self.bound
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
        if is_loopback(&self.bound) {
            return None;
        }
        let address = self.members.clone().unwrap_or_else(|| self.gcs.seat.address.clone().into());
        let trust = match self.pin {
            _ if self.plaintext == Plaintext::Anywhere => "--plaintext".into(),
            Some(pin) => format!("--pin {pin}"),
            None => "--tls-ca CA --tls-cert CERT --tls-key KEY".into(),
        };
        Some(format!("raylet --gcs {address} {trust}"))
    }

    pub async fn serve(self, stop: impl Future) -> anyhow::Result<Departure> {
        self.front.lead(&self.gcs, self.gcs.routes(), stop).await
    }
}

fn public_address(bound: SocketAddr) -> anyhow::Result<Address> {
    if !bound.ip().is_unspecified() {
        return Ok(bound.into());
    }
    Address::new(&process::host_name(), bound.port()).context("this host's name makes no address: pass --advertise-gcs")
}

/// The commonest mistake is to leave `--listen` at its default.
async fn check_reachable(settings: &Settings, bound: SocketAddr) -> anyhow::Result<()> {
    let Some(members) = settings.members.as_ref().filter(|_| is_loopback(&bound)) else { return Ok(()) };
    let is_listed = members.resolve().await.unwrap_or_default().contains(&bound);
    ensure!(is_listed, "this GCS listens on {bound}, which is none of --members: pass --listen with its own address");
    Ok(())
}

/// Gives the GCS a certificate from the cluster's authority. That is kept in the store, so that the pin outlives this
/// machine and comes back with a backup.
struct Certifier {
    tls: Arc<Tls>,
    settings: Settings,
    bound: SocketAddr,
}

impl Certifier {
    /// Makes the authority if there is none.
    fn certify_as_leader(&self, journal: &Journal, contents: &Contents) -> anyhow::Result<Authority> {
        let authority = match stored_authority(&contents.table(META))? {
            Some(authority) => authority,
            None => {
                let (certificate, key) = Authority::generate()?;
                let authority = Authority::from_pem(&certificate, &key)?;
                let rows = vec![Write::put(META, CERTIFICATE_KEY, certificate), Write::put(META, PRIVATE_KEY, key)];
                journal.submit(rows, || ());
                authority
            }
        };
        self.certify(&authority)?;
        Ok(authority)
    }

    /// Off loopback, this leaves the authority's certificate where other clients can be given it.
    fn certify(&self, authority: &Authority) -> anyhow::Result<()> {
        self.tls.serve_as(authority.gcs_identity(own_names(&self.settings, self.bound))?)?;
        if !is_loopback(&self.bound) {
            let path = self.settings.store.directory().join("ca.crt");
            files::write_private(&path, authority.certificate_pem.as_bytes())
                .with_context(|| format!("cannot write {} (see --data-dir)", path.display()))?;
        }
        Ok(())
    }
}

/// As soon as the leader's authority has reached this GCS. Returns only if that fails.
async fn certify_as_follower(certifier: Option<&Certifier>, election: &dyn Election) -> anyhow::Error {
    while let Some(certifier) = certifier {
        match stored_authority(&election.credentials(META)).transpose().map(|found| certifier.certify(&found?)) {
            Some(Ok(())) => break,
            Some(Err(error)) => return error,
            None => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
    std::future::pending().await
}

fn stored_authority(meta: &BTreeMap<Bytes, Bytes>) -> anyhow::Result<Option<Authority>> {
    let text = |key: &str| meta.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
    let Some((certificate, key)) = text(CERTIFICATE_KEY).zip(text(PRIVATE_KEY)) else { return Ok(None) };
    Authority::from_pem(&certificate, &key).map(Some).context("the stored certificate authority is damaged")
}

/// What a browser, or another client that checks the host that it dialled, may know this GCS by.
fn own_names(settings: &Settings, bound: SocketAddr) -> Vec<String> {
    let mut names = vec![process::host_name(), "localhost".into(), bound.ip().to_string()];
    let given = settings.members.iter().flat_map(|members| members.iter()).chain(&settings.advertise_gcs);
    names.extend(given.chain([&settings.listen]).map(|address| address.host().to_owned()));
    if bound.ip().is_unspecified() {
        names.extend(if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().to_string()));
    }
    names.retain(|name| name.is_ascii());
    names.sort();
    names.dedup();
    names
}
