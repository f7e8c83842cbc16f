//! Where Muster keeps files, and how it keeps them private.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

/// `$MUSTER_HOME`, or `~/.muster`.
pub fn home() -> PathBuf {
    std::env::var_os("MUSTER_HOME").map_or_else(|| std::env::home_dir().unwrap_or_default().join(".muster"), Into::into)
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
    fs::rename(write_draft(path, contents)?, path)
}

/// Like [`write_private`], but of several processes that race to make the file, the first wins.
pub fn write_private_once(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = write_draft(path, contents)?;
    let linked = fs::hard_link(&draft, path);
    fs::remove_file(draft)?;
    linked.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn write_draft(path: &Path, contents: &[u8]) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), create_private_dir)?;
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = create_private(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    Ok(draft)
}

/// A directory that no other daemon can use for as long as this value lives.
pub struct DataDir {
    pub path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        Self::try_lock(path)?.with_context(|| {
            format!(
                "the data directory {} is in use: stop the daemon that has it, or pass another --data-dir",
                path.display()
            )
        })
    }

    /// `None` if another daemon has it.
    pub fn try_lock(path: &Path) -> anyhow::Result<Option<Self>> {
        let lock = create_private_dir(path)
            .and_then(|()| OpenOptions::new().append(true).create(true).mode(0o600).open(path.join("lock")))
            .with_context(|| format!("cannot use {} as the data directory (see --data-dir)", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path: path.to_owned(), _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
    }
}
