//! TLS to Redis, which may have to accept whatever Ray's own client does.
//!
//! That client checks only that a named authority signed the certificate. So Redis is commonly set up with one that names
//! no host, is of X.509 version 1, or is its own authority, each of which webpki refuses.

use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConnection, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::X509Certificate;

use super::trust::{Trust, algorithms};
use super::{Identity, client_builder, provider};

/// With neither a file nor a directory, the system's authorities are trusted.
#[derive(Clone, Default)]
pub struct RedisTls {
    pub authority_file: Option<PathBuf>,
    pub authority_directory: Option<PathBuf>,
    /// Asked for in place of the host that is dialled.
    pub server_name: Option<String>,
    pub ignores_name: bool,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl RedisTls {
    /// The files are read each time, so a renewed one applies from the next connection.
    pub fn wrap(
        &self,
        mut socket: TcpStream,
        host: &str,
    ) -> anyhow::Result<rustls::StreamOwned<ClientConnection, TcpStream>> {
        let authorities = self.authorities()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let builder = match self.ignores_name {
            true => client_builder(SignedBy { authorities, roots }),
            false => client_builder(Trust::Roots(roots.into())),
        };
        let config = match &self.identity {
            Some((chain, key)) => {
                let read =
                    |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
                let Identity { chain, key } = Identity::from_pem(&read(chain)?, &read(key)?)?;
                let identity = CertifiedKey::new(chain, provider().key_provider.load_private_key(key)?);
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(host).to_owned())?;
        let mut session = ClientConnection::new(config.into(), name)?;
        session.complete_io(&mut socket)?;
        Ok(rustls::StreamOwned::new(session, socket))
    }

    fn authorities(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let found = match (self.authority_file.as_deref(), self.authority_directory.as_deref()) {
            (None, None) => rustls_native_certs::load_native_certs(),
            (file, directory) => rustls_native_certs::load_certs_from_paths(file, directory),
        };
        let cause = found.errors.first().map(|error| format!(": {error}")).unwrap_or_default();
        ensure!(!found.certs.is_empty(), "found no authority's certificate to trust{cause}");
        Ok(found.certs)
    }
}

#[derive(Debug)]
struct SignedBy {
    authorities: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    Ok(x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?.1)
}

fn has_signed(
    signer: &X509Certificate,
    message: &[u8],
    signature: &[u8],
    by: &[&dyn SignatureVerificationAlgorithm],
) -> bool {
    let key = &signer.public_key().subject_public_key.data;
    by.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

impl SignedBy {
    /// Whether it is current, and is one of the authorities or was signed by one directly.
    fn trusts(&self, leaf: &CertificateDer<'_>) -> bool {
        let Ok(parsed) = parse(leaf) else { return false };
        let is_issuer = |authority: X509Certificate| {
            let (signed, signature) = (parsed.tbs_certificate.as_ref(), &parsed.signature_value.data);
            authority.validity().is_valid() && has_signed(&authority, signed, signature, algorithms().all)
        };
        let certifies = |authority: &CertificateDer| authority == leaf || parse(authority).is_ok_and(is_issuer);
        parsed.validity().is_valid() && self.authorities.iter().any(certifies)
    }
}

impl ServerCertVerifier for SignedBy {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.trusts(leaf) {
            let parsed = ParsedCertificate::try_from(leaf).map_err(|_| CertificateError::UnknownIssuer)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, chain, now, algorithms().all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let of_scheme = algorithms().mapping.iter().find(|(scheme, _)| *scheme == signature.scheme);
        match has_signed(&parse(leaf)?, message, signature.signature(), of_scheme.map_or(&[], |(_, by)| by)) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &parse(leaf)?.public_key().raw.into(), signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
