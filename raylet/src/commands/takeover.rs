//! Taking over the commands of the raylet before this one.

use std::sync::Arc;

use super::Commands;
use super::runner::{self, Runner};
use crate::launch::{Adopted, Launcher, Unidentified};
use crate::ledger::Ledger;
use crate::node::Node;
use crate::shim::protocol::Greeting;

/// Comes before the node joins.
pub async fn take_over(commands: &Arc<Commands>, node: &Arc<Node>) -> anyhow::Result<()> {
    let Launcher { shims, outputs, .. } = &commands.launcher;
    let (adopted, unidentified) = shims.adopt().await?;
    outputs.take_stock(&Vec::from_iter(adopted.iter().map(|adopted| adopted.greeting.info.lease)))?;
    if !adopted.is_empty() {
        tracing::info!(commands = adopted.len(), "took over from the raylet before this one");
    }
    adopted.into_iter().for_each(|adopted| adopt(commands, node, adopted));
    for shim in unidentified {
        tracing::error!(
            shim = shim.process.name,
            pid = shim.process.pid,
            "cannot take a command over, since its shim is silent or cannot be understood: the command is left running, \
             and this node takes no new work until the run is cancelled, the shim answers or is killed, or another raylet takes over"
        );
        node.ledger().on_unidentified_found();
        tokio::spawn(await_identity(commands.clone(), node.clone(), shim));
    }
    // A first shim shows whether cgroups work. If it cannot start, nor can the first command, which says so.
    let _ = commands.launcher.check().await;
    node.ledger().set_why_no_cgroups(shims.why_no_cgroups());
    Ok(())
}

fn adopt(commands: &Arc<Commands>, node: &Arc<Node>, adopted: Adopted) {
    let Adopted { shim, greeting: Greeting { info, earlier }, pipes: [stdout, stderr] } = adopted;
    let results = info.task.map(|_| earlier.into_iter().map(|exit| runner::result_of(exit, None)).collect());
    let output = commands.launcher.outputs.of_lease(info.lease);
    let recording = output.resume(info.task, info.is_attached).spawn(stdout, stderr);
    let (lease, grant) = (info.lease, commands.launcher.grant_of(&info));
    let runner = Runner::new(node, commands, info);
    node.change(|ledger| Vec::from_iter(ledger.adopt(lease, grant, results)));
    tokio::spawn(runner.resume(shim, recording, output));
}

async fn await_identity(commands: Arc<Commands>, node: Arc<Node>, shim: Unidentified) {
    let Unidentified { process, introduction } = shim;
    let end_when_unwanted = async {
        node.until(Ledger::wants_no_unidentified).await;
        tracing::warn!(shim = process.name, "ending a command that was not taken over, since no run wants it");
        process.terminate();
        tokio::time::sleep(commands.launcher.grace).await;
    };
    let introduction = tokio::select! {
        introduction = introduction => introduction,
        () = end_when_unwanted => None,
    };
    match introduction {
        Some(introduction) => {
            tracing::info!(shim = process.name, "a shim that was silent has answered, and its command is taken over");
            adopt(&commands, &node, introduction.adopt(process));
        }
        None => process.end().await,
    }
    node.record(Ledger::on_unidentified_resolved);
}
