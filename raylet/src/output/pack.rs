//! One file for the short streams of a batch's tasks, each of which would otherwise take a block of the disk.
//!
//! A record is the task's index, the stream's number and the length, each in four bytes, and then the whole stream.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;
use rustix::pipe::{SpliceFlags, splice};
use tokio::net::unix::pipe::Receiver;

use super::kept::{Medium, Segment};

pub const LONGEST_STREAM: u64 = 2048;
const HEADER_BYTES: u64 = 12;

pub fn path(directory: &Path) -> PathBuf {
    directory.join("pack")
}

#[derive(Default)]
pub struct Pack {
    file: Option<File>,
    pub length: u64,
}

impl Pack {
    /// Moves all that is in the `pipe`. A record is cut short only if the bytes are still there. May block on the disk.
    pub fn append(
        &mut self,
        directory: &Path,
        (task, stream): (u32, usize),
        pipe: &Receiver,
        length: u64,
    ) -> io::Result<Segment> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(File::create_new(path(directory))?),
        };
        let (header, position) =
            ([task, stream as u32, length as u32].map(u32::to_be_bytes), self.length + HEADER_BYTES);
        let moved = file
            .write_all_at(header.as_flattened(), self.length)
            .and_then(|()| {
                Ok(splice(pipe, None, &*file, Some(&mut { position }), length as usize, SpliceFlags::NONBLOCK)?)
            })
            .inspect_err(|_| _ = file.set_len(self.length))? as u64;
        if moved < length {
            file.write_all_at(&(moved as u32).to_be_bytes(), position - 4)?;
        }
        self.length = position + moved;
        Ok(Segment { start: 0, length: moved, medium: Medium::Pack(position) })
    }
}

/// Each with its stream. May block on the disk.
pub fn segments_of(task: u32, directory: &Path) -> Vec<(usize, Segment)> {
    let whole = std::fs::read(path(directory)).unwrap_or_default();
    let (mut rest, mut found) = (&whole[..], Vec::new());
    while let (Ok(owner), Ok(stream @ (0 | 1)), Ok(length @ 1..)) =
        (rest.try_get_u32(), rest.try_get_u32(), rest.try_get_u32())
        && let Some(after) = rest.get(length as usize..)
    {
        if owner == task {
            let medium = Medium::Pack((whole.len() - rest.len()) as u64);
            found.push((stream as usize, Segment { start: 0, length: length.into(), medium }));
        }
        rest = after;
    }
    found
}
