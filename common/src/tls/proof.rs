//! TLS in which the server proves that it holds the token, for where it has no certificate that the client trusts.
//!
//! Both sides derive an Ed25519 key from the token. The client asks for it by a name that is derived too, the server
//! signs the handshake with it as a raw public key (RFC 7250), and only then does the token travel, inside the session.
//! Whoever has taken the port cannot sign. One who relays to the real server, as `ssh -L` does, sees only ciphertext.

use std::io;
use std::sync::Arc;

use ring::hmac;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{AlertDescription, CertificateError, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};
use subtle::ConstantTimeEq;
use tokio_rustls::TlsConnector;

use super::{client_builder, for_grpc, provider, trust};
use crate::Token;

const NAME_SUFFIX: &str = ".token.muster";
/// What PKCS #8 puts before the 32 bytes of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// What a server needs to prove that it knows a token. The token cannot be worked out from it.
#[derive(Clone)]
pub struct Proof {
    name: [u8; 16],
    key: [u8; 32],
}

impl Proof {
    pub fn of(token: &Token) -> Self {
        let name = *token.derive_bytes("server name").first_chunk().expect("it has 32 bytes");
        Self { name, key: token.derive_bytes("server key") }
    }

    pub fn encode(&self) -> Vec<u8> {
        [&self.name[..], &self.key].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (name, key) = bytes.split_first_chunk()?;
        Some(Self { name: *name, key: key.try_into().ok()? })
    }

    /// What a client asks for it by. Only one that knows this is shown the key, so others get nothing to test guesses
    /// of the token against.
    pub fn name(&self) -> String {
        format!("{}{NAME_SUFFIX}", hex::encode(self.name))
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name().as_bytes().ct_eq(name.as_bytes()).into()
    }

    pub(super) fn mac(&self, message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.key), message)
    }

    fn key(&self) -> CertifiedKey {
        let private = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &self.key].concat());
        let key = provider().key_provider.load_private_key(private.into()).expect("any 32 bytes are an Ed25519 key");
        let public = key.public_key().expect("it follows from the private key").to_vec();
        CertifiedKey::new(vec![public.into()], key)
    }
}

pub fn connector(token: &Token) -> (TlsConnector, ServerName<'static>) {
    let proof = Proof::of(token);
    let mut config = client_builder(ExpectedKey(proof.key().cert.remove(0))).with_no_client_auth();
    config.resumption = Resumption::disabled();
    (for_grpc(config).into(), proof.name().try_into().expect("hex makes a host name"))
}

/// Whether a handshake failed because the server says that it holds another token.
pub fn was_declined(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>());
    cause == Some(&Error::AlertReceived(AlertDescription::AccessDenied))
}

/// The name in a hello that asks for a proof.
pub fn requested<'a>(hello: &'a ClientHello) -> Option<&'a str> {
    hello.server_name().filter(|name| name.ends_with(NAME_SUFFIX))
}

/// With no proof, the handshake ends as [`was_declined`] expects.
pub fn server(proof: Option<&Proof>) -> Arc<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).expect("ring supports TLS 1.3");
    let key = OfferedKey(proof.map(|proof| Arc::new(proof.key())));
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(key));
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

#[derive(Debug)]
struct OfferedKey(Option<Arc<CertifiedKey>>);

impl ResolvesServerCert for OfferedKey {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.clone()
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct ExpectedKey(CertificateDer<'static>);

impl ServerCertVerifier for ExpectedKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if *key == self.0 { Ok(ServerCertVerified::assertion()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _key: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::ServerTlsVersionIsDisabledByOurConfig.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let expected = SubjectPublicKeyInfoDer::from(&*self.0);
        verify_tls13_signature_with_raw_key(message, &expected, signature, &trust::algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
