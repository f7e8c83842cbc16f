//! Output that goes to a file of the user's. The command still gets a pipe, since `> /dev/stderr` would empty a file.

use std::fs::OpenOptions;
use std::io::{self, PipeWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use muster_common::text;
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::task::JoinHandle;

use super::protocol::Exit;

const OUTPUT_MISSING_CODE: i32 = 125;
/// A command can have passed its pipe to a process that is none of its own.
const LONGEST_COPY: Duration = Duration::from_secs(60);

pub struct Copying {
    shown_path: String,
    task: JoinHandle<io::Result<u64>>,
}

impl Copying {
    /// It appends, so that neither a retry nor another replica overwrites anything.
    pub fn start(path: &Path) -> io::Result<(Self, PipeWriter)> {
        if let Some(missing) = path.parent().filter(|directory| !directory.exists()) {
            std::fs::create_dir_all(missing)?;
        }
        // Opening a named pipe that nobody reads would otherwise wait for ever.
        let mut file = OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        let (mut output, write_end) = io::pipe()?;
        let task = tokio::task::spawn_blocking(move || io::copy(&mut output, &mut file));
        Ok((Self { shown_path: text::excerpt(&path.to_string_lossy()), task }, write_end))
    }

    /// For once every process is gone.
    pub async fn finish(self, exit: Exit) -> Exit {
        let cause = match tokio::time::timeout(LONGEST_COPY, self.task).await {
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(_) => return exit,
            Err(_) => format!("it was not done {} after the command", text::span(LONGEST_COPY)),
        };
        Exit { code: OUTPUT_MISSING_CODE, message: format!("cannot write {}: {cause}", self.shown_path), ..exit }
    }
}
