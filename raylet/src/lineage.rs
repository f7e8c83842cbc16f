//! What a raylet leaves in its data directory for the next one: under which ids the GCS may know its work, and
//! under which names its shims wait.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use muster_common::files;
use muster_common::id::NodeSecret;
use serde::{Deserialize, Serialize};

use crate::claims::OwnClaim;

const MAX_IDS: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// `None` if it is kept only in memory.
    #[serde(skip)]
    path: Option<PathBuf>,
    /// Of its ids, oldest first. A GCS that is restored from a backup may know only an old one.
    secrets: Vec<String>,
    /// It stays among them, however many try to join after it.
    last_joined: String,
    pub cluster_id: String,
    /// The raylet before this one made way for it on purpose.
    pub was_reloaded: bool,
    /// What the names of its shims start with. 0.2.0 did not store it.
    pub shim_prefix: String,
}

impl Lineage {
    /// Takes the one that a reload has handed over, or else the `directory`'s. If that is missing or damaged, the raylet
    /// has no predecessor. Nor has it if the predecessor still runs on this machine, and so holds the claim on its shims.
    pub(crate) async fn open(directory: &Path, handed_over: Option<Self>) -> io::Result<(Self, OwnClaim)> {
        let path = directory.join("node.json");
        let stored = || serde_json::from_slice(&std::fs::read(&path).ok()?).ok();
        let mut lineage: Self = handed_over.or_else(stored).unwrap_or_default();
        if lineage.shim_prefix.is_empty() {
            // The next raylet can work this out again, should the disk not take the file.
            let directory = directory.metadata()?;
            lineage.shim_prefix = format!("muster-{:x}-{:x}-", directory.dev(), directory.ino());
        }
        loop {
            if let Some(claim) = OwnClaim::try_new(&format!("shims/{}", lineage.shim_prefix)).await {
                return Ok((Self { path: Some(path), ..lineage }, claim));
            }
            if !lineage.secrets.is_empty() {
                tracing::warn!(?directory, "the data directory is a copy of a running raylet's, so this is a new node");
            }
            lineage = Self { shim_prefix: format!("muster-{:016x}-", fastrand::u64(..)), ..Self::default() };
        }
    }

    /// Comes before the GCS hears of the id that has this `secret`. Returns the secrets of its predecessors.
    pub fn before_joining(&mut self, secret: NodeSecret) -> Vec<NodeSecret> {
        if !self.secrets.contains(&secret.to_string()) {
            if self.secrets.len() == MAX_IDS {
                self.secrets.remove(usize::from(self.secrets[0] == self.last_joined));
            }
            self.secrets.push(secret.to_string());
            self.save();
        }
        self.secrets.iter().filter_map(|known| NodeSecret::from_hex(known).ok()).filter(|it| *it != secret).collect()
    }

    pub fn on_joined(&mut self, secret: NodeSecret, cluster_id: &str) {
        (self.last_joined, self.cluster_id, self.was_reloaded) = (secret.to_string(), cluster_id.into(), false);
        self.save();
    }

    /// The ids before the one that has this `secret` are those of another machine's raylet.
    pub fn disown_predecessors(&mut self, secret: NodeSecret) {
        tracing::warn!("the data directory is a copy of a raylet's that still answers, so this is a new node");
        self.secrets = vec![secret.to_string()];
    }

    pub fn before_reloading(&mut self) {
        self.was_reloaded = true;
        self.save();
    }

    fn save(&self) {
        let Some(path) = &self.path else { return };
        let draft = path.with_extension("new");
        let save = || {
            files::write_private(&draft, &serde_json::to_vec(self)?)?;
            std::fs::rename(&draft, path)
        };
        if let Err(error) = save() {
            tracing::warn!(?path, %error, "cannot record this node's id, so a crash of the raylet would end its work");
        }
    }
}
