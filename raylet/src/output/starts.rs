//! What a lease's directory says about its commands, beside their output.
//!
//! A shim makes it once it holds the lease, and before it starts anything. So a raylet that finds neither such a shim
//! nor the directory knows that nothing has run. Nothing here is synced, so that holds only within one boot.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Once;

use muster_common::{files, process};

/// In the directory until the last of the output has been read from the pipes.
const UNFINISHED: &str = "unfinished";

pub struct Starts {
    /// Holds the boot's id, for as long as every lease that was started in this boot has been given a directory.
    witness: PathBuf,
    begun: Once,
}

/// For a shim to write.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StartRecord {
    #[prost(bytes = "vec", tag = 1)]
    directory: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    witness: Vec<u8>,
}

impl Starts {
    pub fn beside(output: &Path) -> Self {
        Self { witness: output.with_extension("boot"), begun: Once::new() }
    }

    /// For once the GCS has been told of the leases from before this raylet.
    pub fn begin(&self) {
        self.begun.call_once(|| _ = fs::write(&self.witness, process::boot_id()));
    }

    pub(super) fn record_for(&self, directory: PathBuf) -> StartRecord {
        let [directory, witness] = [directory, self.witness.clone()].map(|path| path.into_os_string().into_vec());
        StartRecord { directory, witness }
    }

    pub(super) fn may_include(&self, directory: &Path) -> bool {
        let is_whole = fs::read_to_string(&self.witness).is_ok_and(|boot| boot == process::boot_id());
        !is_whole || directory.try_exists().unwrap_or(true)
    }
}

impl StartRecord {
    /// A full disk does not keep the command from starting.
    pub fn write(&self) {
        let [directory, witness] = [&self.directory, &self.witness].map(|path| Path::new(OsStr::from_bytes(path)));
        if files::create_private_dir(directory).is_err() {
            let _ = fs::remove_file(witness);
        }
        let _ = File::create(directory.join(UNFINISHED));
    }
}

pub(super) fn record_end(directory: &Path) {
    let _ = fs::remove_file(directory.join(UNFINISHED));
}

pub(super) fn is_unfinished(directory: &Path) -> bool {
    directory.join(UNFINISHED).exists()
}
