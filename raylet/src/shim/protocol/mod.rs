//! What a raylet and its shims say to each other.
//!
//! A raylet meets the shims of earlier releases after an upgrade, so it must read what each of them sends, and stop,
//! renew and release in the words of each. A shim never adapts to its raylet.

mod connection;
mod json;
mod messages;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

pub use self::connection::{Received, ToRaylet, ToShim};
pub use self::messages::{CommandInfo, ExecSpec, Exit, Greeting, Identity, Lacking, News, Order, Ready, Stdin};

/// A new field needs no new version. It rises only when a raylet that skipped what is new would act wrongly, and the
/// raylet must then go on reading the earlier ones.
const VERSION: u32 = 1;

/// Holds a shim's name, in its environment and in that of all that it starts.
pub const NAME_VARIABLE: &str = "MUSTER_SHIM";

/// An end of a command's stdout, and one of its stderr.
pub type Pipes = [OwnedFd; 2];

/// The socket at which a shim that has lost its raylet waits for another. It needs no file, and ends with the shim.
pub fn socket_path(name: &str) -> String {
    format!("\0{name}")
}

/// Anyone on the machine can reach or bind such a socket, so each side checks the other.
pub fn is_our_user(socket: &tokio::net::UnixStream) -> bool {
    socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

pub fn asynchronous(socket: std::os::unix::net::UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

pub fn send_pipes(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive_pipes<const N: usize>(socket: impl AsFd) -> io::Result<[OwnedFd; N]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    descriptors.try_into().map_err(|_| io::Error::other("the command's pipes did not arrive"))
}
