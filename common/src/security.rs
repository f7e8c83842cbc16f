//! The flags that say how a daemon or a client proves itself, and whom it trusts.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::tls::{GCS_NAME, Pin, Tls, TlsFiles};
use crate::{Token, files};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Security")]
pub struct Security {
    /// The file that holds the cluster's token, unless MUSTER_TOKEN does [default: ~/.muster/token]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Trust only the authority with this digest, which the GCS prints at start
    #[arg(long, global = true, value_name = "sha256:HEX")]
    pub pin: Option<Pin>,

    /// Trust the authorities in this PEM file, instead of the cluster's own
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,

    /// This process's certificate chain; reloaded when it changes
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The key of --tls-cert
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// Do without TLS, off loopback too: anyone on the network, or on the port that is dialled, can read the token
    #[arg(long, global = true)]
    pub plaintext: bool,
}

impl Security {
    pub fn token_path(&self) -> PathBuf {
        self.token_file.clone().unwrap_or_else(Token::default_file)
    }

    /// Whether the user has said which token to use.
    pub fn names_a_token(&self) -> bool {
        self.token_file.is_some() || std::env::var_os("MUSTER_TOKEN").is_some_and(|token| !token.is_empty())
    }

    pub fn token(&self) -> anyhow::Result<Option<Token>> {
        match Token::from_variable("MUSTER_TOKEN")? {
            Some(token) => Ok(Some(token)),
            None => Token::from_file(&self.token_path()),
        }
    }

    /// For the GCS, which makes the token if there is none.
    pub fn token_or_new(&self) -> anyhow::Result<Token> {
        if let Some(token) = self.token()? {
            return Ok(token);
        }
        let path = self.token_path();
        files::write_private_once(&path, format!("{}\n", Token::random().secret()).as_bytes())
            .with_context(|| format!("cannot write the token file {} (see --token-file)", path.display()))?;
        self.token()?.context("the token file vanished")
    }

    /// The operator's own files, if they gave any.
    pub fn own_tls(&self) -> anyhow::Result<Option<Arc<Tls>>> {
        ensure!(self.tls_cert.is_some() == self.tls_key.is_some(), "--tls-cert and --tls-key go together");
        ensure!(self.tls_cert.is_none() || self.tls_ca.is_some(), "--tls-cert needs --tls-ca, to check peers with");
        let identity = self.tls_cert.clone().zip(self.tls_key.clone());
        let files = self.tls_ca.clone().map(|authority| TlsFiles { authority, identity, mutual: false });
        files.map(Tls::from_files).transpose()
    }

    /// How to recognise the GCS. `None` means without TLS.
    pub fn tls_to_gcs(&self) -> anyhow::Result<Option<Arc<Tls>>> {
        Ok(self.own_tls()?.or_else(|| self.pin.map(|pin| Tls::pinned(pin, GCS_NAME))))
    }
}
