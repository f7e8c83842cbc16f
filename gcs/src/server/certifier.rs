//! The cluster's certificate authority, and the certificate that it gives a GCS. It is kept in the store, so that the pin
//! outlives this machine and comes back with a backup.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use muster_common::address::is_loopback;
use muster_common::tls::{Authority, Tls};
use muster_common::{files, process};

use crate::Settings;
use crate::store::{AUTHORITY_CERTIFICATE_KEY, AUTHORITY_KEY, Contents, Election, Journal, META, Unsealer, Write};

pub struct Certifier<'a> {
    pub tls: Arc<Tls>,
    pub settings: &'a Settings,
    pub bound: SocketAddr,
}

impl Certifier<'_> {
    /// Off loopback, this leaves the authority's certificate where other clients can be given it, and one for browsers,
    /// which would let the authority itself vouch for any site.
    pub fn certify(&self, authority: &Authority) -> anyhow::Result<()> {
        let names = own_names(self.settings, self.bound);
        let for_browsers = authority.narrowed_to(&names)?;
        self.tls.serve_as(authority.gcs_identity(names)?)?;
        if is_loopback(&self.bound) {
            return Ok(());
        }
        for (name, certificate) in [("ca.crt", &authority.certificate_pem), ("browser.crt", &for_browsers)] {
            let path = self.settings.store.directory().join(name);
            // A GCS whose disk is full must still serve, and nothing of its own reads these.
            if let Err(error) = files::write_private(&path, certificate.as_bytes()) {
                tracing::warn!("cannot write {} (see --data-dir): {error}", path.display());
            }
        }
        Ok(())
    }

    /// Certifies as soon as the leader's authority has reached this GCS.
    pub async fn certify_as_follower(&self, election: &Election, unsealer: &Unsealer) -> anyhow::Result<()> {
        loop {
            let opened =
                election.meta().into_iter().filter_map(|(key, row)| Some((key.clone(), unsealer.open(&key, &row)?)));
            match stored_authority(&opened.collect())? {
                Some(authority) => return self.certify(&authority),
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}

/// Makes it if the store has none.
pub fn restore_authority(journal: &Journal, contents: &Contents) -> anyhow::Result<Authority> {
    if let Some(authority) = stored_authority(&contents.table(META))? {
        return Ok(authority);
    }
    let (certificate, key) = Authority::generate()?;
    let authority = Authority::from_pem(&certificate, &key)?;
    journal.submit(
        vec![Write::put(META, AUTHORITY_CERTIFICATE_KEY, certificate), Write::put(META, AUTHORITY_KEY, key)],
        || (),
    );
    Ok(authority)
}

fn stored_authority(meta: &BTreeMap<Bytes, Bytes>) -> anyhow::Result<Option<Authority>> {
    let text = |key: &str| meta.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
    let Some((certificate, key)) = text(AUTHORITY_CERTIFICATE_KEY).zip(text(AUTHORITY_KEY)) else { return Ok(None) };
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
