//! What the shims of Muster 0.2.0 speak. A raylet meets them after an upgrade, until their commands end.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::time::millis;
use muster_proto::v1::ResourceUse;
use serde::Deserialize;
use serde_json::json;

use super::messages::{self, CommandInfo, Greeting, Order};

#[derive(Deserialize)]
enum News {
    Holding(Memo, Vec<Exit>),
    Using(Use),
    Stuck(String),
    Exited(Exit),
    NeverStarted(String),
}

#[derive(Deserialize)]
struct Memo {
    lease: u64,
    task: Option<u32>,
    run_id: String,
    resources: BTreeMap<String, f64>,
    gpus: Vec<String>,
    is_attached: bool,
    pause_after: Option<Duration>,
}

#[derive(Deserialize)]
struct Exit {
    code: i32,
    message: String,
    was_stopped: bool,
    run_time: Duration,
    used: Use,
}

#[derive(Deserialize)]
struct Use {
    peak_memory: u64,
    cpu: Duration,
}

/// In protobuf this byte would open a group, which no message has.
pub fn is_json(frame: &[u8]) -> bool {
    frame.starts_with(b"{")
}

pub fn decode(frame: &[u8]) -> serde_json::Result<messages::News> {
    Ok(match serde_json::from_slice(frame)? {
        News::Holding(Memo { lease, task, run_id, resources, gpus, is_attached, pause_after }, earlier) => {
            let pause_after_ms = pause_after.map(millis);
            let info = CommandInfo { lease, task, run_id, resources, gpus, is_attached, pause_after_ms };
            messages::News::Greeting(Greeting { info, earlier: earlier.into_iter().map(Into::into).collect() }.into())
        }
        News::Using(using) => messages::News::Using(using.into()),
        News::Stuck(trouble) => messages::News::Stuck(trouble),
        News::Exited(exit) => messages::News::Exited(exit.into()),
        News::NeverStarted(cause) => messages::News::NeverStarted(cause),
    })
}

/// `None` for an order that such a shim does not know.
pub fn encode(order: &Order) -> Option<Vec<u8>> {
    let order = match order {
        Order::Stop(()) | Order::Evict(()) | Order::WarnAndStop(()) => json!("Stop"),
        Order::Renew(at_ms) => json!({ "Vouch": Duration::from_millis(*at_ms) }),
        Order::Release(()) => json!("Release"),
        Order::Warn(()) | Order::SetTimeLimit(_) | Order::Signal(_) => return None,
        Order::Run(_) => unreachable!("a shim that was adopted is given no command"),
    };
    Some(order.to_string().into())
}

impl From<Exit> for messages::Exit {
    fn from(Exit { code, message, was_stopped, run_time, used }: Exit) -> Self {
        Self {
            code,
            message,
            was_stopped,
            run_time_us: run_time.as_micros() as u64,
            used: used.into(),
            ..Self::default()
        }
    }
}

impl From<Use> for ResourceUse {
    fn from(Use { peak_memory, cpu }: Use) -> Self {
        Self { peak_memory, cpu_us: cpu.as_micros() as u64, ..Self::default() }
    }
}
