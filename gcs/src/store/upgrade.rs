//! Moving a store to the newest format. A backup of the old one comes first, and without it nothing is changed.
//!
//! Format 3 only adds to format 2, so that move is one write, made while the GCS serves. No table is rewritten, and the
//! backup is written as it is read.

use std::fs::{self, File};
use std::io::Write as _;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use muster_common::files;

use super::space::Space;
use super::{CLUSTER_KEY, Contents, Format, Journal, META, RUN_ENV, Snapshot, Write, backup, format};
use crate::budget::MIB;

/// The store may be on the same disk, and must not find it full. A small disk keeps a tenth.
const ROOM_TO_LEAVE: usize = 64 * MIB;

/// The move of a store that is being served from.
pub struct Upgrade {
    journal: Journal,
    backup: PathBuf,
}

impl Upgrade {
    /// `None` if the store has the newest format. The backup will go in `backups`.
    pub fn of(journal: &Journal, backups: &Path, cluster_id: &str) -> Option<Self> {
        let backup = backup_path(backups, cluster_id, journal.format());
        (journal.format() < Format::NEWEST).then(|| Self { journal: journal.clone(), backup })
    }

    /// For a store that no GCS of an older release shares. After a failure the GCS goes on in the old format.
    pub async fn run(&self) {
        match self.back_up().await {
            Ok(()) => self.move_to_newest().await,
            Err(error) => {
                tracing::error!("the store stays in format {} until the next start: {error:#}", self.journal.format());
            }
        }
    }

    pub(super) async fn back_up(&self) -> anyhow::Result<()> {
        let rows = self.journal.export().await.map_err(|status| anyhow!("{}", status.message()))?;
        let path = self.backup.clone();
        tokio::task::spawn_blocking(move || write_backup(rows, &path)).await?
    }

    pub(super) async fn move_to_newest(&self) {
        let from = self.journal.format();
        if self.journal.set_format(Format::NEWEST).await.is_ok() {
            log_move(from, &self.backup);
        }
    }
}

/// Brings the `contents` of a store that is being opened to a format that a GCS can serve from. `store` is given the
/// writes that did so, and the result.
pub(super) fn at_opening(
    contents: &mut Contents,
    backups: &Path,
    store: impl FnOnce(Vec<Write>, &Contents) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let found = Format::of(contents)?;
    let writes = format::make_usable(contents)?;
    if found != Some(Format::V1) {
        return store(writes, contents);
    }
    // Format 1 has no cold tables, and differs only in the variables, which the backup leaves out.
    let mut old = contents.clone();
    old.apply(Format::V1.mark());
    let backup = backup_path(backups, contents.text(META, CLUSTER_KEY).unwrap_or("cluster"), Format::V1);
    write_backup(Box::new(old.into_writes().map(Ok)), &backup).context("it has format 1, and is left as it is")?;
    store(writes, contents)?;
    log_move(Format::V1, &backup);
    Ok(())
}

fn backup_path(directory: &Path, cluster_id: &str, format: Format) -> PathBuf {
    directory.join(format!("format-{format}-{cluster_id}.backup"))
}

fn log_move(from: Format, backup: &Path) {
    tracing::info!(
        backup = %backup.display(),
        "the store has moved from format {from} to format {}; the backup holds the old one, without runs' variables",
        Format::NEWEST
    );
}

/// Nobody asked for this file, so it leaves out the variables, which must be unreadable once their run has ended.
fn write_backup(rows: Snapshot, path: &Path) -> anyhow::Result<()> {
    let rows = rows.filter(|row| !row.as_ref().is_ok_and(|row| row.table == RUN_ENV));
    let (directory, draft) = (path.with_file_name("."), path.with_added_extension("tmp"));
    let write = || {
        files::create_private_dir(path.parent().unwrap_or(&directory))?;
        let mut file = files::create_private(&draft)?;
        backup::write(rows, |piece| {
            ensure!(Space::of(&directory)?.has_room(piece.len(), ROOM_TO_LEAVE, 10), "the disk is too full");
            Ok(file.write_all(&piece)?)
        })?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        anyhow::Ok(File::open(&directory)?.sync_all()?)
    };
    let written = write().inspect_err(|_| _ = fs::remove_file(&draft));
    written.with_context(|| format!("cannot write the backup {}", path.display()))
}
