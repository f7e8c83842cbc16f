//! `muster nodes NAME`: one node in full, with each of its GPUs.

use muster_common::{resources, text};
use muster_proto::Word;
use muster_proto::v1::{Gpu, Node};

use crate::terminal::{self, Table, line, short};

pub fn print(node: &Node) -> std::io::Result<()> {
    let amounts = |amounts| if node.death.is_some() { String::new() } else { resources::describe(amounts) };
    let runs = node.leases.iter().map(|run| short(run)).collect::<std::collections::BTreeSet<_>>();
    let rows = [
        ("name", node.name.clone()),
        ("id", node.id.clone()),
        ("kind", node.kind().word()),
        ("state", node.state().word()),
        ("drain reason", node.drain_reason.clone()),
        (
            "drain deadline",
            if node.drain_deadline_at_ms > 0 { terminal::timestamp(node.drain_deadline_at_ms) } else { String::new() },
        ),
        ("fault", node.fault.clone()),
        ("death", node.death.as_ref().map(|death| death.message.clone()).unwrap_or_default()),
        ("last failed poll", node.failed_polls.last().map(|poll| poll.error.clone()).unwrap_or_default()),
        ("version", node.version.clone()),
        ("address", node.address.clone()),
        ("joined", terminal::timestamp(node.joined_at_ms)),
        ("total", resources::describe(&node.total)),
        ("free", amounts(&node.available)),
        ("labels", Vec::from_iter(node.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")),
        ("runs", Vec::from_iter(runs).join(", ")),
        ("no cgroups", node.why_no_cgroups.clone()),
    ];
    terminal::pairs(rows.into_iter().filter(|(_, text)| !text.is_empty()))?;
    if node.gpus.is_empty() {
        return Ok(());
    }
    line("")?;
    Table::new(["GPU", "MODEL", "UUID", "NVLINK", "USE", "MEMORY", "RUNS", "HEALTH"])
        .sparing(&["UUID", "NVLINK", "MODEL"])
        .print(node.gpus.iter().map(row))
}

/// `None` if it takes work.
pub fn why_set_aside(gpu: &Gpu) -> Option<String> {
    let drained = gpu
        .drained
        .as_ref()
        .map(|reason| if reason.is_empty() { "drained".into() } else { format!("drained: {reason}") });
    let causes = Vec::from_iter([gpu.fault.clone()].into_iter().filter(|fault| !fault.is_empty()).chain(drained));
    (!causes.is_empty()).then(|| causes.join("; "))
}

fn row(gpu: &Gpu) -> [String; 8] {
    let cells = [
        gpu.index.to_string(),
        gpu.model.clone(),
        gpu.uuid.clone(),
        if gpu.island > 0 { gpu.island.to_string() } else { String::new() },
        gpu.utilization.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default(),
        if gpu.memory_total > 0 {
            format!("{} / {}", text::size(gpu.memory_used), text::size(gpu.memory_total))
        } else {
            String::new()
        },
        Vec::from_iter(gpu.holders.iter().map(|run| short(run))).join(","),
        why_set_aside(gpu).unwrap_or_else(|| if gpu.uuid.is_empty() { "not watched" } else { "sound" }.into()),
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { cell })
}
