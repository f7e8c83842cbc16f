//! Deciding whether a server is the one that was meant.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use x509_parser::extensions::GeneralName;

use super::Pin;

#[derive(Debug)]
pub enum Trust {
    /// The server sends the authority's certificate in its chain.
    Pinned(Pin),
    Roots(Arc<RootCertStore>),
}

impl Trust {
    fn roots(&self, chain: &[CertificateDer<'_>]) -> Result<Arc<RootCertStore>, Error> {
        match self {
            Self::Roots(roots) => Ok(roots.clone()),
            Self::Pinned(pin) => {
                let authority = chain.iter().find(|certificate| Pin::of(certificate) == *pin);
                let authority =
                    authority.ok_or_else(|| Error::General("its authority is not the one in --pin".into()))?;
                let mut roots = RootCertStore::empty();
                roots.add(authority.clone())?;
                Ok(Arc::new(roots))
            }
        }
    }
}

pub(super) fn algorithms() -> WebPkiSupportedAlgorithms {
    super::provider().signature_verification_algorithms
}

/// gRPC accepts an IP address that is listed so, and Ray's own generator writes them so.
fn lists_address_as_dns_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let ServerName::IpAddress(_) = name else { return false };
    let Ok((_, certificate)) = x509_parser::parse_x509_certificate(certificate) else { return false };
    let Ok(Some(names)) = certificate.subject_alternative_name() else { return false };
    names.value.general_names.contains(&GeneralName::DNSName(&name.to_str()))
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &*self.roots(chain)?, &[], now, algorithms().all)?;
        if !lists_address_as_dns_name(leaf, name) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_is_listed_as_a_dns_name_is_accepted_and_no_other() {
        let mut params = rcgen::CertificateParams::default();
        params.subject_alt_names = vec![rcgen::SanType::DnsName("10.0.0.1".try_into().unwrap())];
        let certificate = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone()).unwrap();
        let trust = Trust::Roots(roots.into());
        let accepts = |host: &str| {
            trust.verify_server_cert(certificate.der(), &[], &host.try_into().unwrap(), &[], UnixTime::now()).is_ok()
        };
        assert_eq!(["10.0.0.1", "10.0.0.10", "head"].map(accepts), [true, false, false]);
    }
}
