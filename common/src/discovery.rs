//! How clients and raylets find the GCS: by flag, or through the note that `muster up` keeps while it runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::address::DEFAULT_GCS;
use crate::rpc::{Dialer, Plaintext};
use crate::security::Security;
use crate::tls::{GCS_NAME, Pin, Tls};
use crate::{Address, Invalid, Token, files};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Discovery {
    /// The GCS's address [default: that of a running `muster up`, or 127.0.0.1:7379]
    #[arg(long, global = true, value_name = "ADDR", value_parser = gcs_address)]
    pub gcs: Option<Address>,

    #[command(flatten)]
    pub security: Security,
}

fn gcs_address(text: &str) -> Result<Address, Invalid> {
    Address::parse_or_port(text, default_gcs().port())
}

fn default_gcs() -> Address {
    DEFAULT_GCS.parse().expect("the default is an address")
}

/// Whether a plain `muster up` would listen there.
pub fn is_default_gcs(address: &Address) -> bool {
    let default = default_gcs();
    *address == default || (address.host().eq_ignore_ascii_case("localhost") && address.port() == default.port())
}

impl Discovery {
    /// The dialer has no token if none is to be found.
    pub fn find(&self, reply_limit: usize) -> anyhow::Result<(Address, Dialer)> {
        let local = LocalCluster::running().filter(|local| self.gcs.as_ref().is_none_or(|gcs| *gcs == local.address));
        let address =
            self.gcs.clone().or(local.as_ref().map(|local| local.address.clone())).unwrap_or_else(default_gcs);
        let token = match &local {
            Some(local) if !self.security.names_a_token() => Some(local.token.clone()),
            _ => self.security.token()?,
        };
        let local_pin = local.and_then(|local| local.pin);
        let tls = self.security.tls_to_gcs()?.or_else(|| local_pin.map(|pin| Tls::pinned(pin, GCS_NAME)));
        Ok((address, Dialer { token, tls, plaintext: Plaintext::from_flag(self.security.plaintext), reply_limit }))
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
