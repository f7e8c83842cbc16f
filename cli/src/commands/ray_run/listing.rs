//! How `ps` and `show` make one thing of a Ray cluster's runs.

use std::collections::HashMap;
use std::time::Duration;

use muster_proto::v1::*;

use crate::client::Client;
use crate::commands::PAGE_SIZE;

/// What a cluster's command is shown with.
pub const WORDS: [&str; 3] = ["ray", "run", "--"];
/// With the cluster's id after it, the name of each run that is one of its added nodes.
pub const NODE_NAME: &str = "ray-node-of-";
/// The start of the head's first line, which only its owner and admins can read.
pub const GREETING: &str = "muster: Ray is at ";
const LONGEST_READ: Duration = Duration::from_secs(2);

/// Leaves out the added nodes of each cluster that is among `runs`, and adds those that run to its own.
pub fn fold(runs: Vec<Run>) -> Vec<Run> {
    let clusters = runs.iter().filter(|run| is_cluster(run));
    let mut added: HashMap<_, Vec<String>> = clusters.map(|run| (key(run), Vec::new())).collect();
    let mut rest = Vec::new();
    for run in runs {
        let name = run.spec.as_ref().map(|spec| spec.name.clone()).unwrap_or_default();
        match added.get_mut(&(name, run.owner.clone())) {
            Some(nodes) if run.state() == RunState::Running => nodes.extend(run.node_names),
            Some(_) => {}
            None => rest.push(run),
        }
    }
    for run in &mut rest {
        run.node_names.extend(added.remove(&key(run)).unwrap_or_default());
    }
    rest
}

/// Rows for `muster show`. There are none unless it is a cluster that is running.
pub async fn describe(client: &Client, run: &Run) -> anyhow::Result<Vec<(&'static str, String)>> {
    if !is_cluster(run) || run.state() != RunState::Running {
        return Ok(Vec::new());
    }
    let (name, owner) = key(run);
    let request = ListRunsRequest { name, owner, page_size: PAGE_SIZE, ..ListRunsRequest::default() };
    let added = client.call(runs::LIST_RUNS, &request).await?.runs;
    let added = added.iter().map(|node| match node.state() {
        RunState::Running => node.node_names.join(","),
        _ => format!("one that waits ({:.8})", node.id),
    });
    let place = tokio::time::timeout(LONGEST_READ, place(client, run)).await.ok().flatten();
    Ok(vec![("added nodes", Vec::from_iter(added).join(", ")), ("ray", place.unwrap_or_default())])
}

async fn place(client: &Client, run: &Run) -> Option<String> {
    let request = ReadOutputRequest { id: run.id.clone(), ..ReadOutputRequest::default() };
    let mut chunks = client.stream(runs::READ_OUTPUT, &request).await.ok()?;
    loop {
        let chunk = chunks.next().await.ok()??;
        if chunk.is_stderr {
            return String::from_utf8_lossy(&chunk.data)
                .lines()
                .find_map(|it| it.strip_prefix(GREETING))
                .map(Into::into);
        }
    }
}

fn is_cluster(run: &Run) -> bool {
    run.spec.iter().any(|spec| spec.has_stored_program() && spec.typed_command().iter().take(WORDS.len()).eq(WORDS))
}

/// The name and the owner that its added nodes have.
fn key(cluster: &Run) -> (String, String) {
    (format!("{NODE_NAME}{}", cluster.id), cluster.owner.clone())
}
