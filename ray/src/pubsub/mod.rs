//! Ray's long-poll publishers. A message is encoded once, and every mailbox that gets it holds a pointer.
//!
//! A message for a few subscribers is delivered at once. One for the whole fleet is too, unless another went out a
//! moment ago: then the two travel together, so a thousand joining nodes do not cost a million polls.

mod mailbox;
mod numbering;
mod publisher;
mod subscriptions;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use muster_gcs::store::{Contents, Journal};
use muster_proto::ray::{ChannelType, GcsSubscriberCommandBatchRequest, PubMessage};

use self::publisher::Publisher;
use crate::config::Config;
use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plane {
    Control,
    Observability,
}

impl Plane {
    fn of(channel: i32) -> Option<Self> {
        use ChannelType::*;
        match ChannelType::try_from(channel).ok()? {
            WorkerRefRemovedChannel | WorkerObjectLocationsChannel => None,
            RayErrorInfoChannel | RayLogChannel | RayNodeResourceUsageChannel => Some(Self::Observability),
            _ => Some(Self::Control),
        }
    }
}

/// One for each pubsub service that the release has.
pub struct Publishers(Vec<Arc<Publisher>>);

impl Publishers {
    pub fn start(config: &Config, journal: &Journal, contents: &mut Contents) -> Self {
        let services: &[&[Plane]] = match config.release.has_one_pubsub_service() {
            true => &[&[Plane::Control, Plane::Observability]],
            false => &[&[Plane::Control], &[Plane::Observability]],
        };
        Self(services.iter().map(|planes| Publisher::start(planes, config, journal.clone(), contents)).collect())
    }

    pub fn all(&self) -> &[Arc<Publisher>] {
        &self.0
    }

    pub fn of(&self, plane: Plane) -> &Publisher {
        self.0.iter().find(|publisher| publisher.serves(plane)).expect("each plane has one")
    }

    pub fn publish(&self, message: PubMessage) {
        self.of_channel(message.channel_type).publish(message);
    }

    /// With whichever has the first channel.
    pub fn subscribe(&self, request: GcsSubscriberCommandBatchRequest) -> Result<bool, Error> {
        self.of_channel(request.commands.first().map_or(0, |command| command.channel_type)).command(request)
    }

    fn of_channel(&self, channel: i32) -> &Publisher {
        self.of(Plane::of(channel).unwrap_or(Plane::Control))
    }
}
