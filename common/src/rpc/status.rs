//! Telling apart the ways in which a call fails, without reading the text of a message.

use tonic::Status;
use tonic::metadata::MetadataValue;

/// Marks a status whose message is the server's own account of why it cannot serve.
const EXPLAINED_HEADER: &str = "muster-explained";

/// `UNAVAILABLE` from a server that was reached, and whose `cause` a client should show as it is.
pub fn unavailable(cause: impl Into<String>) -> Status {
    let mut status = Status::unavailable(cause);
    status.metadata_mut().insert(EXPLAINED_HEADER, MetadataValue::from_static("1"));
    status
}
