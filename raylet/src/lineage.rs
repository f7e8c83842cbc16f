//! What a raylet leaves in its data directory for the next one: under which ids the GCS may know its work.

use std::path::{Path, PathBuf};

use muster_common::files;
use muster_common::id::NodeSecret;
use serde::{Deserialize, Serialize};

const MAX_IDS: usize = 64;

#[derive(Default, Serialize, Deserialize)]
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
}

impl Lineage {
    /// One that is missing or damaged has no predecessor.
    pub fn load(directory: &Path) -> Self {
        let path = directory.join("node.json");
        let stored = std::fs::read(&path).ok().and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        Self { path: Some(path), ..stored.unwrap_or_default() }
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
            tracing::warn!(?path, %error, "cannot record this node's id, so a restart of the raylet would end its work");
        }
    }
}
