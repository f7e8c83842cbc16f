//! Going on from one member, when a majority is lost for good.

use std::path::Path;

use anyhow::ensure;
use openraft::LogIdOptionExt;

use super::member::{LOG_DIRECTORY, is_members_directory, open_directory};
use crate::store::{META, RESTORED_KEY, Write};

/// Turns a stopped member's data directory into a lone GCS's. The others may have acknowledged more than it holds,
/// so it is treated as a backup is.
pub fn recover(directory: &Path) -> anyhow::Result<()> {
    let not_a_member = || format!("{} is not the data directory of a member", directory.display());
    ensure!(is_members_directory(directory), not_a_member());
    let (store, log) = open_directory(directory)?;
    ensure!(store.group_id().is_some(), not_a_member());
    let unapplied = log.entries(store.applied().last_log_id.next_index()..);
    store.leave_group(unapplied, vec![Write::put(META, RESTORED_KEY, "")])?;
    Ok(std::fs::remove_dir_all(directory.join(LOG_DIRECTORY))?)
}
