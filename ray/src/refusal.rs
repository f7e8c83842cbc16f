//! Ray's own status codes, and how a request is turned down.

use muster_common::Invalid;
use muster_gcs::machine::Full;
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
}

impl Code {
    pub fn status(self, message: impl Into<String>) -> GcsStatus {
        GcsStatus { code: self as i32, message: message.into() }
    }

    pub fn refuse(self, message: impl Into<String>) -> Refusal {
        Refusal::Final(self, message.into())
    }
}

#[derive(Debug)]
pub enum Refusal {
    /// Reaches Ray's caller.
    Final(Code, String),
    /// `UNAVAILABLE`, which Ray's clients retry.
    Passing(Status),
}

impl Refusal {
    /// The autoscaler and pubsub commands fail with `ABORTED`, the code's name, and the text in the details.
    pub fn into_aborted(self) -> Status {
        match self {
            Self::Final(code, text) => Status::with_details(tonic::Code::Aborted, format!("{code:?}"), text.into()),
            Self::Passing(status) => status,
        }
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Code::InvalidArgument.refuse(invalid.0)
    }
}

impl From<Full> for Refusal {
    fn from(full: Full) -> Self {
        Code::Invalid.refuse(full.to_string())
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Passing(status)
    }
}
