//! Where Muster keeps files, and how it keeps them private.

mod data_dir;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub use data_dir::DataDir;

/// `$MUSTER_HOME`, or `~/.muster`.
pub fn home() -> PathBuf {
    let named = std::env::var_os("MUSTER_HOME").filter(|path| !path.is_empty());
    named.map_or_else(|| std::env::home_dir().unwrap_or_default().join(".muster"), Into::into)
}

/// A shell does this for a word that starts with `~/`, but not in a config file, a variable or `--flag=~/x`.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens a file that only its owner reads, emptying it.
pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Replaces `path` in one step, so that a reader never sees half of it.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::rename(write_draft(path, contents)?, path)?;
    sync_name(path)
}

/// Like [`write_private`], but of several processes that race to make the file, the first wins.
pub fn write_private_once(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = write_draft(path, contents)?;
    let linked = fs::hard_link(&draft, path);
    fs::remove_file(draft)?;
    match linked {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => sync_name(path),
    }
}

/// Syncing a file does not make its name outlast a power cut.
fn sync_name(path: &Path) -> io::Result<()> {
    File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()
}

fn write_draft(path: &Path, contents: &[u8]) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), create_private_dir)?;
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = create_private(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    Ok(draft)
}
