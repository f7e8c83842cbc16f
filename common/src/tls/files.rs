//! An operator's certificate files, looked at again before each handshake.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;

use super::{Configs, Identity, Trust, client_builder, for_grpc, provider};

#[derive(Clone)]
pub struct TlsFiles {
    pub authority: PathBuf,
    /// A certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Whether clients must show a certificate too.
    pub mutual: bool,
}

/// Enough to notice a rewrite, a rename or a swapped symbolic link.
#[derive(Clone, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed_at_ns: i128,
}

pub(super) struct Watched {
    files: TlsFiles,
    seen: Mutex<Vec<Option<Stamp>>>,
}

impl Watched {
    pub fn new(files: TlsFiles) -> Self {
        Self { seen: Mutex::new(stamps(&files)), files }
    }

    /// True once for each change.
    pub fn take_change(&self) -> bool {
        let now = stamps(&self.files);
        std::mem::replace(&mut *self.seen.lock(), now.clone()) != now
    }

    pub fn load(&self) -> anyhow::Result<Configs> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&read(&self.files.authority)?).flatten());
        ensure!(!roots.is_empty(), "{} holds no PEM certificate", self.files.authority.display());
        let roots = Arc::new(roots);
        let client = client_builder(Trust::Roots(roots.clone()));
        let Some((chain, key)) = &self.files.identity else {
            return Ok(Configs { client: for_grpc(client.with_no_client_auth()), server: None });
        };
        let with_identity = || {
            let identity = Identity::from_pem(&read(chain)?, &read(key)?)?;
            let client = for_grpc(client.with_client_auth_cert(identity.chain.clone(), identity.key.clone_key())?);
            let clients = match self.files.mutual {
                true => WebPkiClientVerifier::builder_with_provider(roots, provider()).build()?,
                false => WebPkiClientVerifier::no_client_auth(),
            };
            anyhow::Ok(Configs { client, server: Some(identity.into_server(clients)?) })
        };
        with_identity().with_context(|| format!("cannot use {} with the key {}", chain.display(), key.display()))
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn stamps(files: &TlsFiles) -> Vec<Option<Stamp>> {
    let paths = files.identity.iter().flat_map(|(chain, key)| [chain, key]).chain([&files.authority]);
    let stamp = |file: std::fs::Metadata| Stamp {
        inode: file.ino(),
        size: file.size(),
        changed_at_ns: i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec()),
    };
    paths.map(|path| path.metadata().ok().map(stamp)).collect()
}
