//! Ray's own status codes, and how a request is turned down.

use muster_common::Invalid;
use muster_gcs::budget::Full;
use muster_proto::ray::GcsStatus;
use tonic::Status;

/// These are not gRPC's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    KeyError = 2,
    Invalid = 4,
    CreationTaskError = 16,
    NotFound = 17,
    SchedulingCancelled = 19,
    AlreadyExists = 20,
    InvalidArgument = 34,
    GcsPassive = 38,
}

impl Code {
    pub fn status(self, message: impl Into<String>) -> GcsStatus {
        GcsStatus { code: self as i32, message: message.into() }
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        Error::Permanent(self, message.into())
    }
}

#[derive(Debug)]
pub enum Error {
    /// Reaches Ray's caller.
    Permanent(Code, String),
    /// `UNAVAILABLE`, which Ray's clients retry.
    Retryable(Status),
}

impl Error {
    /// The autoscaler and pubsub commands fail with `ABORTED`, the code's name, and the text in the details.
    pub fn into_aborted(self) -> Status {
        match self {
            Self::Permanent(code, text) => Status::with_details(tonic::Code::Aborted, format!("{code:?}"), text.into()),
            Self::Retryable(status) => status,
        }
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Code::InvalidArgument.error(invalid.0)
    }
}

impl From<Full> for Error {
    fn from(full: Full) -> Self {
        Code::Invalid.error(full.to_string())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Retryable(status)
    }
}
