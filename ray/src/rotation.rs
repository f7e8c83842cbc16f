//! A log file that is rotated as Ray rotates its own: `name` becomes `name.1`, and that `name.2`.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub struct RotatingFile {
    path: PathBuf,
    file: File,
    bytes: u64,
    max_bytes: u64,
    backups: usize,
}

impl RotatingFile {
    pub fn open(path: PathBuf, max_bytes: u64, backups: usize) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let file = append_to(&path)?;
        Ok(Self { bytes: file.metadata()?.len(), path, file, max_bytes, backups })
    }

    fn rotate(&mut self) -> io::Result<()> {
        let numbered = |number: usize| self.path.with_added_extension(number.to_string());
        for number in (1..self.backups).rev().filter(|number| numbered(*number).exists()) {
            fs::rename(numbered(number), numbered(number + 1))?;
        }
        if self.path.exists() {
            fs::rename(&self.path, numbered(1))?;
        }
        self.file = append_to(&self.path)?;
        self.bytes = 0;
        Ok(())
    }
}

pub fn append_to(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).open(path)
}

impl Write for RotatingFile {
    /// What one call is given stays in one file.
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        if self.bytes > 0 && self.bytes + lines.len() as u64 > self.max_bytes {
            self.rotate()?;
        }
        self.file.write_all(lines)?;
        self.bytes += lines.len() as u64;
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
