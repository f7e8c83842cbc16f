//! Telling apart the ways in which a call fails, without reading the text of a message.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::{Address, text};

/// Marks a status whose message is the server's own account of why it cannot serve.
const EXPLAINED_HEADER: &str = "muster-explained";
const FAILOVER_HEADER: &str = "muster-failover";

/// `UNAVAILABLE` from a server that was reached, and whose `cause` a client should show as it is.
pub fn unavailable(cause: impl Into<String>) -> Status {
    let mut status = Status::unavailable(cause);
    status.metadata_mut().insert(EXPLAINED_HEADER, MetadataValue::from_static("1"));
    status
}

/// Whether the server made this status with [`unavailable`].
pub fn is_explained(status: &Status) -> bool {
    status.metadata().contains_key(EXPLAINED_HEADER)
}

/// `UNAVAILABLE` for a call that a change of leader cut off. It may have taken effect, and is worth repeating at once.
pub fn leader_changed() -> Status {
    let mut status = unavailable("the leader changed during the call; repeat it");
    status.metadata_mut().insert(FAILOVER_HEADER, MetadataValue::from_static("1"));
    status
}

/// Whether the server made this status with [`leader_changed`].
pub fn is_failover(status: &Status) -> bool {
    status.metadata().contains_key(FAILOVER_HEADER)
}

/// Whether the peer's machine answered that nothing listens on the port.
pub fn was_refused(status: &Status) -> bool {
    errno(status) == Some(Errno::CONNREFUSED)
}

/// Whether the answer came from a process that has taken the peer's address, and knows neither its id nor its token.
pub fn was_another_process(status: &Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::Unauthenticated)
        || status.source().is_some_and(<dyn Error>::is::<Unproven>)
}

/// Whether this machine lacked the descriptors or the memory to try.
pub fn was_not_sent(status: &Status) -> bool {
    matches!(errno(status), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

fn errno(status: &Status) -> Option<Errno> {
    status.source().and_then(<dyn Error>::downcast_ref).and_then(Errno::from_io_error)
}

#[derive(Debug, thiserror::Error)]
#[error(
    "what listens at {0} is not Muster, or is an older release: it cannot prove that it holds the token, so it was not \
     sent it"
)]
struct Unproven(Address);

pub(super) fn unproven(address: &Address) -> Status {
    caused_by(Code::FailedPrecondition, Unproven(address.clone()))
}

pub(super) fn unreachable(error: io::Error) -> Status {
    caused_by(Code::Unavailable, error)
}

pub(super) fn broken(error: h2::Error) -> Status {
    Status::unavailable(format!("the connection broke: {error}"))
}

pub(super) fn no_answer(deadline: Duration) -> Status {
    Status::deadline_exceeded(format!("no answer in {}", text::span(deadline)))
}

fn caused_by(code: Code, error: impl Error + Send + Sync + 'static) -> Status {
    let mut status = Status::new(code, error.to_string());
    status.set_source(Arc::new(error));
    status
}
