//! The small process between the raylet and a command, which sees to it that nothing is orphaned.
//!
//! A shim is a subreaper, so every descendant stays below it, even one that forks twice into a session of its own. It
//! reports the exit only when it has no child left, and can then be given another command. When its socket to the
//! raylet ends, the raylet is dead, and it kills whatever it has.

pub(crate) mod protocol;
mod spawn;
mod tree;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::process as sys;

use self::protocol::{Connection, News, Order};
use self::tree::{ProcessTree, Signals};

/// The name under which a binary acts as a shim.
pub const NAME: &str = "muster-shim";

/// Its stdin is the socket to the raylet, and its stdout the one over which each command's pipes come.
pub fn main() -> anyhow::Result<()> {
    spawn::shed_inherited_state()?;
    // Out of the raylet's session, so that Ctrl-C at its terminal reaches commands only as an orderly stop.
    sys::setsid()?;
    sys::set_child_subreaper(Some(sys::getpid()))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve())
}

async fn serve() -> anyhow::Result<()> {
    let mut raylet = Connection::new(UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?))?;
    let mut signals = Signals::listen()?;
    raylet.send(&News::Ready).await?;
    loop {
        let order = tokio::select! {
            order = raylet.receive() => order,
            _ = signals.terminated.recv() => return Ok(()),
        };
        let spec = match order {
            Some(Order::Run(spec)) => spec,
            // Its command ended a moment before.
            Some(Order::Stop) => continue,
            None => return Ok(()),
        };
        let pipes = protocol::receive_pipes(std::io::stdout())?;
        let news = match spawn::spawn(&spec, &pipes) {
            Ok(command) => {
                News::Exited(ProcessTree::new(command, &spec, pipes).supervise(&mut raylet, &mut signals).await)
            }
            Err(news) => news,
        };
        // A raylet that is dead needs no news.
        let _ = raylet.send(&news).await;
    }
}
