//! A shim's connection to its raylet, and the wait for another when that one has gone.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, timeout_at};

use super::protocol::{self, ExecSpec, Greeting, News, Order, Pipes, Received, ToRaylet};

/// However little a run is willing to wait for its node, a raylet has this long to restart.
const SHORTEST_WAIT: Duration = Duration::from_secs(10);

pub enum Event {
    Order(Order),
    RayletGone,
    /// No raylet has come in time, and none can now.
    Abandoned,
}

pub struct Uplink {
    raylet: Option<ToRaylet>,
    raylet_gone_at: Instant,
    /// `None` once abandoned.
    listener: Option<UnixListener>,
    /// A raylet that connected before the last one's end was noticed.
    successor: Option<UnixStream>,
    holding: Option<Holding>,
}

/// What a lease has produced so far.
struct Holding {
    greeting: Greeting,
    /// Kept open, so that what no raylet has read yet stays in them.
    read_ends: Pipes,
    outcome: Option<News>,
    lost_after: Duration,
}

impl Uplink {
    pub fn open(name: &str, raylet: UnixStream) -> std::io::Result<Self> {
        Ok(Self {
            raylet: Some(ToRaylet::new(raylet)),
            raylet_gone_at: Instant::now(),
            listener: Some(UnixListener::bind(protocol::socket_path(name))?),
            successor: None,
            holding: None,
        })
    }

    /// Whether it has a raylet, or something to keep for one.
    pub fn has_a_purpose(&self) -> bool {
        self.raylet.is_some() || (self.holding.is_some() && self.listener.is_some())
    }

    pub fn hold(&mut self, spec: &ExecSpec, read_ends: Pipes) {
        let mut earlier = Vec::new();
        if let Some(before) = self.holding.take().filter(|before| before.greeting.info.lease == spec.info.lease) {
            earlier = before.greeting.earlier;
            if let Some(News::Exited(exit)) = before.outcome {
                earlier.push(exit);
            }
        }
        let greeting = Greeting { info: spec.info.clone(), earlier };
        let lost_after = spec.lost_after().max(SHORTEST_WAIT);
        self.holding = Some(Holding { greeting, read_ends, outcome: None, lost_after });
    }

    pub fn conclude(&mut self, outcome: News) {
        self.tell(outcome.clone());
        if let Some(holding) = &mut self.holding {
            holding.outcome = Some(outcome);
        }
    }

    pub fn release(&mut self) {
        self.holding = None;
    }

    pub fn abandon(&mut self) {
        self.listener = None;
    }

    pub fn tell(&mut self, news: News) {
        let Some(raylet) = &mut self.raylet else { return };
        if !(matches!(news, News::Using(_)) && raylet.is_backed_up()) {
            raylet.queue(news);
        }
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(raylet) = &mut self.raylet {
                let received = tokio::select! {
                    biased;
                    received = raylet.receive() => received,
                    socket = accept_a_raylet(self.listener.as_ref()) => {
                        self.successor = Some(socket);
                        continue;
                    }
                };
                match received {
                    Received::Message(order) => return Event::Order(order),
                    Received::Unreadable(_) => continue,
                    Received::Closed => {}
                }
                (self.raylet, self.raylet_gone_at) = (None, Instant::now());
                return Event::RayletGone;
            }
            let (listener @ Some(_), Some(holding)) = (&self.listener, &self.holding) else {
                return std::future::pending().await;
            };
            if let Some(socket) = self.successor.take() {
                self.raylet = holding.greet(socket);
                continue;
            }
            match timeout_at(self.raylet_gone_at + holding.lost_after, accept_a_raylet(listener.as_ref())).await {
                Ok(socket) => self.successor = Some(socket),
                Err(_) => {
                    self.abandon();
                    return Event::Abandoned;
                }
            }
        }
    }
}

/// Other users are turned away at all times, or they could fill the backlog and so hide the shim from a raylet.
async fn accept_a_raylet(listener: Option<&UnixListener>) -> UnixStream {
    let Some(listener) = listener else { return std::future::pending().await };
    loop {
        match listener.accept().await {
            Ok((socket, _)) if protocol::is_our_user(&socket) => return socket,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

impl Holding {
    fn greet(&self, socket: UnixStream) -> Option<ToRaylet> {
        protocol::send_pipes(&socket, &self.read_ends.each_ref().map(AsFd::as_fd)).ok()?;
        let mut raylet = ToRaylet::new(socket);
        raylet.queue(News::Greeting(self.greeting.clone().into()));
        if let Some(outcome) = &self.outcome {
            raylet.queue(outcome.clone());
        }
        Some(raylet)
    }
}
