//! The agent on the head node, which takes the GCS's metrics and events.

use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::Channel;
use muster_proto::Method;
use parking_lot::Mutex;
use prost::Message;
use tonic::Status;

use crate::server::Ray;

pub struct Agent {
    /// From the GCS's command line. Up to Ray 2.53 the head's record has none.
    given_port: Option<u16>,
    connection: Mutex<Option<Channel>>,
}

impl Agent {
    pub fn new(given_port: Option<u16>) -> Self {
        Self { given_port, connection: Mutex::default() }
    }

    /// `None` while there is no head.
    pub fn address(&self, ray: &Ray) -> Option<Address> {
        let stored = ray.machine.stored();
        let head = &stored.nodes.head()?.info;
        let port = u16::try_from(head.metrics_agent_port).ok().filter(|port| *port > 0).or(self.given_port)?;
        Address::new(&head.node_manager_address, port).ok()
    }

    pub async fn call<In: Message, Out: Message + Default>(
        &self,
        ray: &Ray,
        deadline: Duration,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        let address = self.address(ray).ok_or_else(|| Status::unavailable("there is no head"))?;
        let channel = {
            let connection = &mut *self.connection.lock();
            connection.take_if(|open| open.address() != address);
            connection.get_or_insert_with(|| ray.peers.dialer.channel(address)).clone()
        };
        channel.call_within(deadline, method, request).await
    }
}
