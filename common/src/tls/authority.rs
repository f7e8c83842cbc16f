//! The certificate authority that a GCS makes at first start.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, NameConstraints, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{GCS_NAME, Identity, Pin, RAYLET_NAME, node_name};
use crate::NodeId;

const NARROWED_LIFETIME: Duration = Duration::from_hours(2 * 365 * 24);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate_pem: String,
    pub pin: Pin,
}

impl Authority {
    /// A new authority's certificate and key, as PEM.
    pub fn generate() -> anyhow::Result<(String, String)> {
        let key = new_key()?;
        Ok((authority_params().self_signed(&key)?.pem(), key.serialize_pem()))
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
    pub fn certify_raylet(&self, public_key_pem: &str, node: Option<NodeId>) -> anyhow::Result<String> {
        let name = node.as_ref().map_or(RAYLET_NAME.into(), node_name);
        self.issue(&SubjectPublicKeyInfo::from_pem(public_key_pem)?, &name, Vec::new())
    }

    /// What a browser can be told to trust, as PEM: this authority, for a limited time, and only for these `hosts`.
    pub fn narrowed_to(&self, hosts: &[String]) -> anyhow::Result<String> {
        let subtree = |host: &str| match host.parse::<IpAddr>() {
            Ok(ip) => GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(ip, if ip.is_ipv4() { 32 } else { 128 })),
            Err(_) => GeneralSubtree::DnsName(host.into()),
        };
        // With no address among them, every address would be permitted.
        let permitted = hosts.iter().map(String::as_str).chain([GCS_NAME, "127.0.0.1"]).map(subtree);
        let mut params = authority_params();
        params.name_constraints =
            Some(NameConstraints { permitted_subtrees: permitted.collect(), excluded_subtrees: Vec::new() });
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.serial_number = Some(fastrand::u64(1..1 << 63).into());
        params.not_after = (SystemTime::now() + NARROWED_LIFETIME).into();
        Ok(params.self_signed(self.issuer.key())?.pem())
    }

    fn issue(&self, key: &impl PublicKeyData, role: &str, mut names: Vec<String>) -> anyhow::Result<String> {
        names.push(role.to_owned());
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, crate::text::clipped(role, 64));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem() + &self.certificate_pem)
    }
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Muster cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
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
pub(super) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
