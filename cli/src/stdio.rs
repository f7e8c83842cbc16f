//! The standard streams, as if they blocked. Another program that shares one may have made it non-blocking.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

pub struct Blocking<T>(T);

pub fn stdin() -> Blocking<io::Stdin> {
    Blocking(io::stdin())
}

pub fn stdout() -> Blocking<io::StdoutLock<'static>> {
    Blocking(io::stdout().lock())
}

pub fn stderr() -> Blocking<io::StderrLock<'static>> {
    Blocking(io::stderr().lock())
}

impl<T: AsFd> Blocking<T> {
    fn when<R>(&mut self, is_ready: PollFlags, mut call: impl FnMut(&mut T) -> io::Result<R>) -> io::Result<R> {
        loop {
            match call(&mut self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, is_ready)], None))?;
                }
                outcome => return outcome,
            }
        }
    }
}

impl<T: AsFd + Read> Read for Blocking<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when(PollFlags::IN, |stream| stream.read(buffer))
    }
}

impl<T: AsFd + Write> Write for Blocking<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(PollFlags::OUT, |stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.when(PollFlags::OUT, T::flush)
    }
}
