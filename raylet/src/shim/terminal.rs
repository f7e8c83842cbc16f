//! A pseudo-terminal for a command.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::pipe;

/// Makes a new terminal the command's own, in a session of its own, and returns the other end.
#[allow(unsafe_code, reason = "the session must be made between fork and exec")]
pub fn attach(command: &mut Command, rows: u32, columns: u32) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize(&master, rows, columns)?;
    let path = pty::ptsname(&master, Vec::new())?;
    let terminal = rustix::fs::open(path, flags.into(), rustix::fs::Mode::empty())?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal.try_clone()?);
    let take_control = move || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(&terminal)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(take_control) };
    Ok(master)
}

pub fn resize(master: impl AsFd, rows: u32, columns: u32) -> io::Result<()> {
    let [ws_row, ws_col] = [rows, columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    Ok(termios::tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Ends, with an error, once no process has the terminal open and all has been copied.
pub async fn copy_output(master: Arc<AsyncFd<OwnedFd>>, stdout: OwnedFd) -> io::Result<()> {
    let (mut stdout, mut buffer) = (pipe::Sender::from_owned_fd(stdout)?, [0; 4096]);
    while let length @ 1.. = master.async_io(Interest::READABLE, |it| Ok(rustix::io::read(it, &mut buffer)?)).await? {
        stdout.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
