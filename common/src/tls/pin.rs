//! The digest by which the cluster's authority is known.

use std::str::FromStr;

use rustls::pki_types::CertificateDer;

use crate::Invalid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pin([u8; 32]);

impl Pin {
    pub(super) fn of(certificate: &CertificateDer) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl FromStr for Pin {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let digits = text.trim().to_lowercase().trim_start_matches("sha256:").replace(':', "");
        let digest = hex::decode(digits).ok().and_then(|bytes| bytes.try_into().ok());
        digest.map(Self).ok_or_else(|| Invalid("expected sha256: and 64 hex digits, as the GCS prints at start".into()))
    }
}

impl std::fmt::Display for Pin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}
