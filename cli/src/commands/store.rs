//! `muster store`.

use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use muster_common::discovery::Discovery;
use muster_common::{files, text};
use muster_gcs::StoreSettings;
use muster_gcs::store::backup;
use muster_proto::v1::{ExportStoreRequest, cluster};

use crate::client::Client;
use crate::stdio;
use crate::terminal::note;

pub const EXAMPLES: &str = "\
Examples:
  muster store export cluster.backup
  muster store export | zstd > cluster.backup.zst
  muster store import cluster.backup --data-dir /var/lib/muster
  muster store import cluster.backup --store redis://cache";

#[derive(clap::Subcommand)]
pub enum Store {
    /// Write a consistent backup of a live GCS. Its secrets are sealed under the cluster's token, which it lacks
    #[command(after_help = EXAMPLES)]
    Export {
        /// [default: stdout]
        file: Option<PathBuf>,
    },
    /// Restore a backup into an empty store, before starting a GCS on it
    #[command(after_help = EXAMPLES)]
    Import {
        /// [default: stdin]
        file: Option<PathBuf>,
        #[command(flatten)]
        store: StoreSettings,
    },
}

impl Store {
    pub async fn run(self, discovery: &Discovery) -> anyhow::Result<()> {
        let named = |file: Option<PathBuf>| file.filter(|file| file != Path::new("-"));
        match self {
            Self::Export { file } => export(&Client::new(discovery).await?, named(file)).await,
            Self::Import { file, store } => import(named(file), &store),
        }
    }
}

/// A file is replaced only by a backup that is whole.
async fn export(client: &Client, file: Option<PathBuf>) -> anyhow::Result<()> {
    ensure!(file.is_some() || !std::io::stdout().is_terminal(), "a backup is binary: name a file for it");
    let mut chunks = client
        .channel
        .stream(cluster::EXPORT_STORE, &ExportStoreRequest {})
        .await
        .map_err(|status| client.failure(status))?;
    let mut backup = Vec::new();
    while let Some(chunk) = chunks.next().await.map_err(|status| client.failure(status))? {
        backup.extend_from_slice(&chunk.data);
    }
    let Some(file) = file else {
        return Ok(stdio::stdout().write_all(&backup).and_then(|()| stdio::stdout().flush())?);
    };
    ensure!(
        !file.exists() || file.is_file(),
        "{} is not a regular file: leave the name out, and redirect stdout",
        file.display()
    );
    let folder = std::path::absolute(&file)?.with_file_name("");
    ensure!(folder.is_dir(), "there is no directory {}", folder.display());
    files::write_private(&file, &backup).with_context(|| format!("cannot write {}", file.display()))?;
    note(format_args!("Wrote {} to {}.", text::size(backup.len() as u64), file.display()));
    Ok(())
}

fn import(file: Option<PathBuf>, store: &StoreSettings) -> anyhow::Result<()> {
    let read = || {
        let mut backup = Vec::new();
        match &file {
            Some(file) => std::fs::File::open(file)?.read_to_end(&mut backup)?,
            None => stdio::stdin().read_to_end(&mut backup)?,
        };
        backup::decode(backup.into())
    };
    let contents = read()
        .with_context(|| format!("cannot restore {}", file.as_deref().unwrap_or(Path::new("stdin")).display()))?;
    let rows = contents.rows();
    let location = store.location()?;
    location.import(contents)?;
    note(format_args!("Restored {} into {location}.", text::count(rows, "record")));
    Ok(())
}
