//! A GCS that an operator starts, as opposed to one that Ray does.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use muster_common::address::is_loopback;
use muster_common::rpc::{Dialer, Listener, Plaintext, TokenAuthenticator};
use muster_common::security::Security;
use muster_common::tls::{Pin, RAYLET_NAME, Tls};
use muster_common::{Address, Addresses, Token, process};

use super::certifier::{Certifier, restore_authority};
use super::{Additions, Departure, Plan, Started, Startup, Takeover};
use crate::nodes::reports::MAX_REPORT_BYTES;
use crate::store::Contents;
use crate::store::group::Preference;
use crate::{Core, Settings};

/// Has its store and its port, and is ready to serve.
pub struct Standalone {
    started: Started,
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
        let mut store = settings.store.location()?;
        let own_tls = security.own_tls()?;
        ensure!(
            own_tls.is_none() || security.tls_cert.is_some(),
            "with --tls-ca the GCS needs --tls-cert and --tls-key"
        );
        let mut listener = Listener::bind(&settings.listen).await?;
        let bound = listener.address;
        check_reachable(settings, bound).await?;
        let token = security.token_or_new()?;
        let unsealer = store.seal_under(Some(&token), &settings.seal)?;
        let plaintext = Plaintext::from_flag(security.plaintext);
        let serving_tls = own_tls.clone().unwrap_or_else(Tls::awaiting_identity);
        (listener.tls, listener.plaintext) = (Some(serving_tls.clone()), plaintext);
        let certifier = own_tls.is_none().then_some(Certifier { tls: serving_tls, settings, bound });

        let restore = |core: &Arc<Core>, contents: &mut Contents| {
            unsealer.restore(&core.journal, contents)?;
            let authority = certifier.is_some().then(|| restore_authority(&core.journal, contents)).transpose()?;
            let tls = own_tls.clone().or(authority.as_ref().map(|authority| Tls::pinned(authority.pin, RAYLET_NAME)));
            let to_raylets = Dialer {
                token: Some(token.clone()),
                tls,
                plaintext,
                reply_limit: MAX_REPORT_BYTES,
                ..Dialer::default()
            };
            Ok(Additions { to_raylets, authority, provider: None, own: () })
        };
        let plan = Plan {
            settings,
            store: &store,
            address: settings.advertise_gcs.clone().map_or_else(|| public_address(bound), Ok)?,
            takeover: Takeover::ByElection(Preference::Ordinary),
            to_other_gcss: Dialer::between_members(token.clone()),
        };
        let startup = Startup::prepare(plan, restore)?;
        let election = startup.election();
        if election.is_some() {
            tracing::info!(address = %bound, %store, "the GCS is listening, and stands by until it leads");
        }
        let certify_as_follower = async {
            let Some((certifier, election)) = certifier.as_ref().zip(election) else { return Ok(()) };
            certifier.certify_as_follower(&election, &unsealer).await
        };
        let started = tokio::select! {
            started = startup.start(listener, Arc::new(TokenAuthenticator(token.clone())), stop) => started?,
            Err(error) = certify_as_follower => return Err(error),
        };
        let Some((started, ())) = started else { return Ok(None) };

        let authority = started.gcs.authority.as_ref();
        if let Some((certifier, authority)) = certifier.as_ref().zip(authority) {
            certifier.certify(authority)?;
        }
        let pin = authority.map(|authority| authority.pin);
        Ok(Some(Self { started, bound, plaintext, members: settings.members.clone(), token, pin }))
    }

    pub fn bound(&self) -> SocketAddr {
        self.bound
    }

    /// Where the store is, and whether this start began a new cluster in it.
    pub fn describe_store(&self) -> String {
        let location = self.started.gcs.core.journal.status().location;
        if self.started.gcs.core.store_was_empty { format!("{location}, which was empty") } else { location }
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
        let address = self.members.clone().unwrap_or_else(|| self.started.gcs.leader.address.clone().into());
        let trust = match self.pin {
            _ if self.plaintext == Plaintext::Anywhere => "--plaintext".into(),
            Some(pin) => format!("--pin {pin}"),
            None => "--tls-ca CA --tls-cert CERT --tls-key KEY".into(),
        };
        Some(format!("raylet --gcs {address} {trust}"))
    }

    pub async fn serve(self, stop: impl Future) -> anyhow::Result<Departure> {
        self.started.serve(|_| (), stop).await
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
    if is_loopback(&bound)
        && let Some(members) = &settings.members
    {
        let is_listed = members.resolve().await.unwrap_or_default().contains(&bound);
        ensure!(
            is_listed,
            "this GCS listens on {bound}, which is none of --members: pass --listen with its own address"
        );
    }
    Ok(())
}
