//! The certificate authority that a GCS makes at first start.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{GCS_NAME, Identity, Pin, RAYLET_NAME};

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate_pem: String,
    pub pin: Pin,
}

impl Authority {
    /// A new authority's certificate and key, as PEM.
    pub fn generate() -> anyhow::Result<(String, String)> {
        let key = new_key()?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Muster cluster authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn from_pem(certificate_pem: &str, key_pem: &str) -> anyhow::Result<Self> {
        Ok(Self {
            issuer: Issuer::from_ca_cert_pem(certificate_pem, KeyPair::from_pem(key_pem)?)?,
            pin: Pin::of(&CertificateDer::from_pem_slice(certificate_pem.as_bytes())?),
            certificate_pem: certificate_pem.to_owned(),
        })
    }

    /// `hosts` are further names, for browsers and for clients that check the host they dialled.
    pub fn gcs_identity(&self, hosts: Vec<String>) -> anyhow::Result<Identity> {
        let key = JoiningKey::generate()?;
        key.certified_by(&self.issue(&key.0, GCS_NAME, hosts)?)
    }

    /// The chain for a raylet's key, as PEM.
    pub fn certify_raylet(&self, public_key_pem: &str) -> anyhow::Result<String> {
        self.issue(&SubjectPublicKeyInfo::from_pem(public_key_pem)?, RAYLET_NAME, Vec::new())
    }

    fn issue(&self, key: &impl PublicKeyData, role: &str, mut names: Vec<String>) -> anyhow::Result<String> {
        names.push(role.to_owned());
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, role);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem() + &self.certificate_pem)
    }
}

/// A key that never leaves the process that made it.
pub struct JoiningKey(KeyPair);

impl JoiningKey {
    pub fn generate() -> anyhow::Result<Self> {
        Ok(Self(new_key()?))
    }

    pub fn public_pem(&self) -> String {
        self.0.public_key_pem()
    }

    pub fn certified_by(&self, chain_pem: &str) -> anyhow::Result<Identity> {
        Identity::from_pem(chain_pem.as_bytes(), self.0.serialize_pem().as_bytes())
    }
}

/// Every browser and gRPC library takes P-256. The library's default, P-384, costs ten times as much a handshake.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
