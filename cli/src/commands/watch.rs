//! `muster watch`.

use std::io::Write;

use muster_proto::Word;
use muster_proto::v1::event::Change;
use muster_proto::v1::{Event, ListNodesRequest, RayWork, WatchRequest, cluster};
use tonic::Code;

use crate::client::Client;
use crate::stdio;
use crate::terminal::{self, short};

/// Print changes to nodes, runs, keys and Ray's work as they happen
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster watch\n  muster watch --json --after 1798761600000042")]
pub struct Watch {
    /// Resume after this revision [default: start with the next change]
    #[arg(long, value_name = "REVISION")]
    after: Option<u64>,

    /// Print a line of JSON for each event
    #[arg(long)]
    json: bool,
}

impl Watch {
    /// Goes on under a new leader. It ends with an error, never with a silent gap, if events were missed.
    pub async fn run(mut self, client: &Client) -> anyhow::Result<()> {
        if self.after.is_none() {
            let request = ListNodesRequest { page_size: 1, ..ListNodesRequest::default() };
            self.after = Some(client.call(cluster::LIST_NODES, &request).await?.revision);
        }
        loop {
            let request = WatchRequest { after_revision: self.after };
            let mut events = match client.stream(cluster::WATCH, &request).await {
                Ok(events) => events,
                // A GCS is there, and waits for a leader.
                Err(status) if muster_common::rpc::is_explained(&status) => {
                    client.ride_out(status).await?;
                    continue;
                }
                Err(status) => return Err(client.failure(status)),
            };
            loop {
                match events.next().await {
                    Ok(Some(event)) => self.print(event)?,
                    Ok(None) => return Ok(()),
                    Err(status) if status.code() == Code::Unavailable => break client.ride_out(status).await?,
                    Err(status) => return Err(client.failure(status)),
                }
            }
        }
    }

    fn print(&mut self, event: Event) -> anyhow::Result<()> {
        self.after = Some(event.revision);
        if self.json {
            writeln!(stdio::stdout(), "{}", serde_json::to_string(&event)?)?;
        } else if !is_routine(&event) {
            terminal::line(describe(event))?;
        }
        Ok(())
    }
}

/// Ray's autoscaler rewrites its status every few seconds, which would bury all else.
fn is_routine(event: &Event) -> bool {
    matches!(&event.change, Some(Change::Key(change)) if change.key.starts_with(b"__autoscaling_status"))
}

fn describe(event: Event) -> String {
    let (what, detail) = match event.change {
        Some(Change::Node(node)) => (
            format!("node {} {} is {}", short(&node.id), node.name, node.state().word()),
            node.death.map(|death| death.message),
        ),
        Some(Change::Run(run)) => {
            let exit = run.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
            let nodes = if run.nodes.is_empty() { String::new() } else { format!(" on {}", run.node_names.join(",")) };
            (
                format!("run {} {}{nodes}{exit}", short(&run.id), run.state().word()),
                Some(run.message).filter(|message| !message.is_empty()),
            )
        }
        Some(Change::Key(key)) => (
            format!("key {} was {}", String::from_utf8_lossy(&key.key), if key.deleted { "deleted" } else { "put" }),
            None,
        ),
        Some(Change::Reporting(switch)) => (format!("reporting is {}", switch.mode().word()), None),
        Some(Change::Ray(RayWork { kind, id, name, state, detail, .. })) => {
            (format!("{} is {state}", format!("{kind} {} {name}", short(&id)).trim_end()), Some(detail))
        }
        None => ("a change that this version does not know".into(), None),
    };
    format!(
        "{} {what}{}",
        terminal::timestamp(event.changed_at_ms),
        detail.map(|detail| format!(": {detail}")).unwrap_or_default()
    )
}
