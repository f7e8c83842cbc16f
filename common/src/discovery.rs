//! How clients and raylets find the GCS: by flag, or through the note that `muster up` keeps while it runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::address::DEFAULT_GCS;
use crate::rpc::{Dialer, Plaintext};
use crate::security::Security;
use crate::tls::{GCS_NAME, Pin, Tls};
use crate::{Address, Addresses, Token, files};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Discovery {
    /// The GCS's address, or those of its members [default: a running `muster up`, 127.0.0.1:7379, or a head of Ray's here]
    #[arg(long, global = true, value_name = "ADDR,…")]
    pub gcs: Option<Addresses>,

    #[command(flatten)]
    pub security: Security,
}

fn default_gcs() -> Address {
    DEFAULT_GCS.parse().expect("the default is an address")
}

/// Whether a plain `muster up` would listen there.
pub fn is_default_gcs(addresses: &Addresses) -> bool {
    let (default, [address]) = (default_gcs(), &**addresses) else { return false };
    *address == default || (address.host() == "localhost" && address.port() == default.port())
}

impl Discovery {
    /// The dialer has no token if none is to be found.
    pub fn find(&self, reply_limit: usize) -> anyhow::Result<(Addresses, Dialer)> {
        let is_meant = |local: &LocalCluster| self.gcs.as_ref().is_none_or(|gcs| *gcs == local.address.clone().into());
        let local = LocalCluster::running().filter(is_meant);
        let unnamed = || local.as_ref().map_or_else(default_gcs, |local| local.address.clone()).into();
        let addresses = self.gcs.clone().unwrap_or_else(unnamed);
        let token = match &local {
            Some(local) if !self.security.names_a_token() => Some(local.token.clone()),
            _ => self.security.token()?,
        };
        let local_pin = local.and_then(|local| local.pin);
        let tls = self.security.tls_to_gcs()?.or_else(|| local_pin.map(|pin| Tls::pinned(pin, GCS_NAME)));
        let plaintext = Plaintext::from_flag(self.security.plaintext);
        Ok((addresses, Dialer { token, tls, plaintext, reply_limit, ..Dialer::default() }))
    }

    /// The variables with which another process on this machine finds, and trusts, the GCS at `addresses`.
    pub fn variables(&self, addresses: &Addresses) -> Vec<(String, String)> {
        let Security { pin, tls_ca, plaintext, .. } = &self.security;
        let authority = tls_ca.as_ref().and_then(|path| std::path::absolute(path).ok());
        let values = [
            ("MUSTER_GCS", Some(addresses.to_string())),
            ("MUSTER_PIN", pin.map(|pin| pin.to_string())),
            ("MUSTER_TLS_CA", authority.map(|path| path.display().to_string())),
            ("MUSTER_PLAINTEXT", plaintext.then(|| "true".into())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

pub struct LocalCluster {
    pub address: Address,
    pub token: Token,
    /// Given if the address needs TLS.
    pub pin: Option<Pin>,
}

/// The note counts only while this holds its lock, so one left by `kill -9` misleads nobody.
pub struct Note {
    _locked: File,
}

impl LocalCluster {
    /// `None` if another `muster up` of this account already has the note.
    pub fn announce(&self) -> io::Result<Option<Note>> {
        if Self::running().is_some() {
            return Ok(None);
        }
        files::create_private_dir(&files::home())?;
        let mut file = files::create_private(&note_path())?;
        let pin = self.pin.map(|pin| pin.to_string()).unwrap_or_default();
        writeln!(file, "{}\n{}\n{pin}", self.address, self.token.secret())?;
        file.lock()?;
        Ok(Some(Note { _locked: file }))
    }

    fn running() -> Option<Self> {
        let file = File::open(note_path()).ok()?;
        let is_abandoned = file.try_lock_shared().is_ok();
        if is_abandoned {
            return None;
        }
        let text = io::read_to_string(file).ok()?;
        let mut lines = text.lines();
        Some(Self {
            address: lines.next()?.parse().ok()?,
            token: Token::new(lines.next()?).ok()?,
            pin: lines.next()?.parse().ok(),
        })
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(note_path());
    }
}

fn note_path() -> PathBuf {
    files::home().join("up")
}
