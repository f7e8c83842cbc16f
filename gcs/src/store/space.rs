//! How much room the disk of a directory has.

use std::io;
use std::path::Path;

pub struct Space {
    pub free: u64,
    size: u64,
}

impl Space {
    pub fn of(directory: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(directory)?;
        Ok(Self { free: disk.f_bavail * disk.f_frsize, size: disk.f_blocks * disk.f_frsize })
    }

    /// Whether `bytes` more would leave `reserve` free, or on a small disk, one `part` in so many.
    pub fn has_room(&self, bytes: usize, reserve: usize, part: u64) -> bool {
        // Some network file systems report no size at all.
        self.size == 0 || self.free >= bytes as u64 + (reserve as u64).min(self.size / part)
    }
}
