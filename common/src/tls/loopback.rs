//! A [`super::proof`] for clients whose TLS takes only certificates, as Python's gRPC does.
//!
//! The server has a certificate that lasts as long as its process. A client fetches that in plain text, by the name of its
//! token's proof, together with a MAC under the proof's key. It then trusts that certificate alone.

use std::sync::{Arc, LazyLock};

use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;

use super::{Identity, Proof};

/// What the certificate names, and a client asks for in its hello.
pub const NAME: &str = "loopback.muster";

/// The certificate as PEM, and what serves it.
static OWN: LazyLock<(String, Arc<ServerConfig>)> = LazyLock::new(|| {
    let make = || {
        let key = super::authority::new_key()?;
        let pem = rcgen::CertificateParams::new([NAME.into()])?.self_signed(&key)?.pem();
        let identity = Identity::from_pem(pem.as_bytes(), key.serialize_pem().as_bytes())?;
        anyhow::Ok((pem, identity.into_server(WebPkiClientVerifier::no_client_auth())?))
    };
    make().expect("nothing in it comes from outside")
});

/// A line with the MAC in hex, and then the certificate.
pub fn attested_certificate(proof: &Proof) -> String {
    let (pem, _) = &*OWN;
    format!("{}\n{pem}", hex::encode(proof.mac(pem.as_bytes())))
}

pub(crate) fn server() -> Arc<ServerConfig> {
    OWN.1.clone()
}
