//! Output that goes to a file of the user's. The command still gets a pipe, since `> /dev/stderr` would empty a file.

use std::fs::{File, OpenOptions};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use muster_common::text;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::sync::oneshot;

use super::protocol::Exit;

const OUTPUT_MISSING_CODE: i32 = 125;
/// A command can have passed its pipe to a process that is none of its own.
const LONGEST_COPY: Duration = Duration::from_secs(60);
/// A longer line is written in pieces.
const LONGEST_LINE: usize = 1 << 20;
/// The start of a line waits this long for its end.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

pub struct Copying {
    shown_path: String,
    /// Why the command was ended, for the file's last line.
    cause: oneshot::Sender<String>,
    task: oneshot::Receiver<io::Result<()>>,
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
        let ((output, write_end), (cause, ending)) = (io::pipe()?, oneshot::channel());
        let copy = move || {
            let is_mid_line = copy_lines(output, &mut file)?;
            if let Ok(cause) = ending.blocking_recv() {
                file.write_all(format!("{}muster: {cause}\n", if is_mid_line { "\n" } else { "" }).as_bytes())?;
            }
            close(file)
        };
        // A thread of its own keeps the rights that this one has now, and so the owner's quota.
        let (report, task) = oneshot::channel();
        std::thread::Builder::new().spawn(move || report.send(copy()).is_ok())?;
        Ok((Self { shown_path: text::excerpt(&path.to_string_lossy()), cause, task }, write_end))
    }

    /// For once every process is gone.
    pub async fn finish(self, exit: Exit) -> Exit {
        match &exit {
            Exit { was_stopped: true, .. } => _ = self.cause.send("the command was stopped".into()),
            Exit { message, .. } if message.is_empty() => drop(self.cause),
            Exit { message, .. } => _ = self.cause.send(format!("the command failed: {message}")),
        }
        let cause = match tokio::time::timeout(LONGEST_COPY, self.task).await {
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(_) => return exit,
            Err(_) => format!("it was not done {} after the command", text::span(LONGEST_COPY)),
        };
        Exit { code: OUTPUT_MISSING_CODE, message: format!("cannot write {}: {cause}", self.shown_path), ..exit }
    }
}

/// Each write ends at the end of a line, so that commands that share the file do not tear each other's. Returns whether
/// the last line lacks its end.
fn copy_lines(mut output: PipeReader, file: &mut impl Write) -> io::Result<bool> {
    let (mut held, mut chunk, mut is_mid_line) = (Vec::new(), vec![0; 64 << 10], false);
    let mut line_began = Instant::now();
    loop {
        if !held.is_empty() && !is_readable_within(&output, LONGEST_HOLD.saturating_sub(line_began.elapsed())) {
            file.write_all(&std::mem::take(&mut held))?;
        }
        let read = match output.read(&mut chunk) {
            Ok(0) => return file.write_all(&held).map(|()| is_mid_line),
            Ok(length) => &chunk[..length],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        is_mid_line = !read.ends_with(b"\n");
        // A progress bar ends its lines with a carriage return alone.
        let last_end = memchr::memrchr(b'\n', read).or_else(|| memchr::memrchr(b'\r', &read[..read.len() - 1]));
        let whole_lines = last_end.map(|end| held.len() + end + 1);
        if held.is_empty() || whole_lines.is_some() {
            line_began = Instant::now();
        }
        held.extend(read);
        let due = whole_lines.unwrap_or(if held.len() >= LONGEST_LINE { held.len() } else { 0 });
        file.write_all(held.drain(..due).as_slice())?;
    }
}

fn is_readable_within(pipe: &PipeReader, wait: Duration) -> bool {
    poll(&mut [PollFd::new(pipe, PollFlags::IN)], Timespec::try_from(wait).ok().as_ref()) != Ok(0)
}

/// NFS reports a failed write only now.
#[allow(unsafe_code, reason = "the standard library ignores the result of closing")]
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and nothing owns it any more.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
