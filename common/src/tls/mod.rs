//! TLS under the cluster's own authority, or with an operator's files.

mod authority;
mod files;
pub mod loopback;
mod pin;
pub(crate) mod proof;
mod redis;
mod trust;

use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, ServerConfig};

pub use authority::{Authority, JoiningKey};
pub use files::TlsFiles;
pub use pin::Pin;
pub use proof::Proof;
pub use redis::RedisTls;
use trust::Trust;

/// The names in the certificates that the cluster's authority issues. They stand for roles, not for hosts, so any
/// address works, and no raylet can pass for the GCS.
pub const GCS_NAME: &str = "gcs.muster";
/// Only of the raylets of release 0.2.0, which can therefore pass for each other.
pub const RAYLET_NAME: &str = "raylet.muster";

pub fn node_name(node: &crate::NodeId) -> String {
    format!("{node}.node.muster")
}

pub struct Tls {
    configs: ArcSwap<Configs>,
    /// The name that a peer's certificate must bear. `None`: the host that was dialled.
    peer_name: Option<String>,
    files: Option<files::Watched>,
}

struct Configs {
    client: Arc<ClientConfig>,
    /// `None` until this side has a certificate.
    server: Option<Arc<ServerConfig>>,
}

/// A certificate chain and its key.
pub struct Identity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Tls {
    pub fn pinned(pin: Pin, peer_name: &'static str) -> Arc<Self> {
        Self::trusting(Trust::Pinned(pin), Some(peer_name.into()))
    }

    /// Trusts nobody, and serves once [`Tls::serve_as`] has been called.
    pub fn awaiting_identity() -> Arc<Self> {
        Self::trusting(Trust::Roots(rustls::RootCertStore::empty().into()), None)
    }

    fn trusting(trust: Trust, peer_name: Option<String>) -> Arc<Self> {
        let configs = Configs { client: for_grpc(client_builder(trust).with_no_client_auth()), server: None };
        Arc::new(Self { configs: ArcSwap::from_pointee(configs), peer_name, files: None })
    }

    pub fn from_files(files: TlsFiles) -> anyhow::Result<Arc<Self>> {
        let watched = files::Watched::new(files);
        let configs = ArcSwap::from_pointee(watched.load()?);
        Ok(Arc::new(Self { configs, peer_name: None, files: Some(watched) }))
    }

    pub fn serve_as(&self, identity: Identity) -> anyhow::Result<()> {
        let server = Some(identity.into_server(WebPkiClientVerifier::no_client_auth())?);
        self.configs.store(Arc::new(Configs { client: self.configs.load().client.clone(), server }));
        Ok(())
    }

    pub(crate) fn server(&self) -> Option<Arc<ServerConfig>> {
        self.current().server.clone()
    }

    /// With the same trust, for a peer whose certificate must bear another name.
    pub fn expecting(&self, peer_name: String) -> Arc<Self> {
        Arc::new(Self { configs: ArcSwap::new(self.current()), peer_name: Some(peer_name), files: None })
    }

    pub(crate) fn connector(&self, host: &str) -> std::io::Result<(tokio_rustls::TlsConnector, ServerName<'static>)> {
        let name = self.peer_name.as_deref().unwrap_or(host).to_owned();
        let name = ServerName::try_from(name).map_err(std::io::Error::other)?;
        Ok((self.current().client.clone().into(), name))
    }

    fn current(&self) -> Arc<Configs> {
        if let Some(files) = &self.files
            && files.take_change()
        {
            match files.load() {
                Ok(configs) => self.configs.store(Arc::new(configs)),
                Err(error) => tracing::warn!("keeping the previous TLS files: {error:#}"),
            }
        }
        self.configs.load_full()
    }
}

impl Identity {
    fn from_pem(chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        Ok(Self {
            chain: CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().context("bad certificate")?,
            key: PrivateKeyDer::from_pem_slice(key).context("bad private key")?,
        })
    }

    fn into_server(self, clients: Arc<dyn ClientCertVerifier>) -> anyhow::Result<Arc<ServerConfig>> {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(clients).with_single_cert(self.chain, self.key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn client_builder(
    trust: impl ServerCertVerifier + 'static,
) -> rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    // rustls's servers choose P-384 if it is offered. It costs ten times as much, and a GCS dials the whole fleet at once.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    let builder = ClientConfig::builder_with_provider(CryptoProvider { kx_groups, ..(*provider()).clone() }.into());
    let builder = builder.with_safe_default_protocol_versions().expect("ring supports the default versions");
    builder.dangerous().with_custom_certificate_verifier(Arc::new(trust))
}

fn for_grpc(mut config: ClientConfig) -> Arc<ClientConfig> {
    config.alpn_protocols = vec![b"h2".to_vec()];
    Arc::new(config)
}
