//! Small pieces of Ray's wire format that several parts need.

use std::net::{Ipv4Addr, SocketAddr};

use bytes::Bytes;
use muster_common::{Address, Time};
use muster_proto::ray::function_descriptor::FunctionDescriptor as Function;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, ErrorTableData, FunctionDescriptor, GcsNodeInfo, PubMessage};
use prost::Message;

use crate::ids::{JobId, NodeId};

pub fn encoded(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

/// Reads back what [`encoded`] made, or what was checked when the store was opened.
pub fn decoded<M: Message + Default>(bytes: &Bytes) -> M {
    M::decode(bytes.clone()).expect("it was decoded once before")
}

/// The publisher gives it its sequence number.
pub fn publication(channel: ChannelType, key_id: Bytes, inner: InnerMessage) -> PubMessage {
    PubMessage { channel_type: channel.into(), key_id, sequence_id: 0, inner_message: Some(inner) }
}

/// A message that the drivers of `job` print; all drivers, if it is nil.
pub fn warning(key: String, job: JobId, kind: &str, error_message: String, now: Time) -> PubMessage {
    let timestamp = now.unix_ms() as f64;
    job_error(key, &ErrorTableData { job_id: job.bytes(), r#type: kind.into(), error_message, timestamp })
}

/// Stock's words, which people's alerts match.
pub fn missed_heartbeats(id: NodeId, node: &GcsNodeInfo) -> String {
    let GcsNodeInfo { node_manager_address: address, node_name: name, .. } = node;
    format!(
        "The node with node id: {id} and address: {address} and node name: {name} has been marked dead because the \
         detector has missed too many heartbeats from it."
    )
}

pub fn job_error(key: String, error: &ErrorTableData) -> PubMessage {
    publication(ChannelType::RayErrorInfoChannel, key.into(), InnerMessage::ErrorInfoMessage(encoded(error)))
}

/// In whichever language. The class is empty for a plain function.
pub fn class_and_function(descriptor: Option<&FunctionDescriptor>) -> (&str, &str) {
    match descriptor.and_then(|descriptor| descriptor.function_descriptor.as_ref()) {
        Some(Function::PythonFunctionDescriptor(function)) => (&function.class_name, &function.function_name),
        Some(Function::JavaFunctionDescriptor(function)) => (&function.class_name, &function.function_name),
        Some(Function::CppFunctionDescriptor(function)) => (&function.class_name, &function.function_name),
        None => ("", ""),
    }
}

/// Anything but a positive number stands for no deadline.
pub fn deadline(unix_ms: i64) -> Time {
    Time::from_deadline_ms(unix_ms.max(0) as u64)
}

/// The address in a stored record. One that is no address, which stock lets through, refuses every connection.
pub fn stored_address(host: &str, port: i32) -> Address {
    let parsed = u16::try_from(port).ok().and_then(|port| Address::new(host, port).ok());
    parsed.unwrap_or_else(|| SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())
}
