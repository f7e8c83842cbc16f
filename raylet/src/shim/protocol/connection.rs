//! The two ends of the socket between a raylet and a shim. Only the socket's end means that the other side is gone.

use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use prost::Message;
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::messages::{News, NewsFrame, Order, OrderFrame};
use super::{VERSION, json};

#[derive(Debug, PartialEq)]
pub enum Received<T> {
    Message(T),
    /// With the cause. The other side is still there.
    Unreadable(String),
    Closed,
}

/// The raylet's end.
pub struct ToShim {
    frames: Frames,
    speaks_json: bool,
}

impl ToShim {
    pub fn new(socket: UnixStream) -> Self {
        Self { frames: Frames::new(socket), speaks_json: false }
    }

    /// It goes out during [`ToShim::flush`] or [`ToShim::receive`], so a hung shim holds nothing up.
    pub fn queue(&mut self, order: Order) {
        let frame = if self.speaks_json {
            json::encode(&order)
        } else {
            Some(OrderFrame { order: Some(order) }.encode_to_vec())
        };
        frame.into_iter().for_each(|frame| self.frames.queue(frame));
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        SinkExt::<Bytes>::flush(&mut self.frames.framed).await
    }

    /// It is safe to cancel.
    pub async fn receive(&mut self) -> Received<News> {
        let decode = |frame: Bytes| {
            self.speaks_json = json::is_json(&frame);
            if self.speaks_json {
                return Ok(json::decode(&frame)?);
            }
            let NewsFrame { version, news } = Message::decode(frame)?;
            anyhow::ensure!(version == VERSION, "it speaks version {version}, and this raylet {VERSION}");
            news.ok_or_else(unknown_kind)
        };
        self.frames.receive(decode).await
    }
}

/// The shim's end.
pub struct ToRaylet(Frames);

impl ToRaylet {
    pub fn new(socket: UnixStream) -> Self {
        Self(Frames::new(socket))
    }

    /// It goes out during [`ToRaylet::receive`], so a hung raylet holds nothing up.
    pub fn queue(&mut self, news: News) {
        self.0.queue(NewsFrame { version: VERSION, news: Some(news) }.encode_to_vec());
    }

    pub fn is_backed_up(&self) -> bool {
        !self.0.framed.write_buffer().is_empty()
    }

    /// It is safe to cancel.
    pub async fn receive(&mut self) -> Received<Order> {
        self.0.receive(|frame| OrderFrame::decode(frame)?.order.ok_or_else(unknown_kind)).await
    }
}

fn unknown_kind() -> anyhow::Error {
    anyhow::anyhow!("it is of an unknown kind")
}

struct Frames {
    framed: Framed<UnixStream, LengthDelimitedCodec>,
    /// A length was beyond belief, so no later frame can be found.
    is_out_of_step: bool,
}

impl Frames {
    fn new(socket: UnixStream) -> Self {
        Self { framed: Framed::new(socket, LengthDelimitedCodec::new()), is_out_of_step: false }
    }

    fn queue(&mut self, frame: Vec<u8>) {
        self.framed.start_send_unpin(Bytes::from(frame)).expect("it is far smaller than a frame may be");
    }

    async fn receive<T>(&mut self, decode: impl FnOnce(Bytes) -> anyhow::Result<T>) -> Received<T> {
        if self.is_out_of_step {
            let _ = SinkExt::<Bytes>::flush(&mut self.framed).await;
            let _ = tokio::io::copy(self.framed.get_mut(), &mut tokio::io::sink()).await;
            return Received::Closed;
        }
        let next = std::future::poll_fn(|context| {
            // If the other side is gone, reading shows it.
            let _ = SinkExt::<Bytes>::poll_flush_unpin(&mut self.framed, context);
            self.framed.poll_next_unpin(context)
        });
        match next.await {
            Some(Ok(frame)) => {
                decode(frame.freeze()).map_or_else(|error| Received::Unreadable(error.to_string()), Received::Message)
            }
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                self.is_out_of_step = true;
                Received::Unreadable(error.to_string())
            }
            Some(Err(_)) | None => Received::Closed,
        }
    }
}
