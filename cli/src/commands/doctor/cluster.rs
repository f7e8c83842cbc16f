//! The way to the GCS, and what the GCS knows of its members and nodes.

use std::time::Duration;

use futures_util::future::join_all;
use muster_common::discovery::{Discovery, is_default_gcs};
use muster_common::rpc::LARGEST_MESSAGE;
use muster_common::{Address, text};
use muster_proto::v1::*;
use tokio::net::TcpStream;
use tonic::Code;

use super::machine::{FOR_CGROUPS, HERE};
use super::{Check, Finding, probe};
use crate::client::Client;
use crate::commands::nodes;

const PATIENCE: Duration = Duration::from_secs(3);
const MOST_PROBED: usize = 64;
const FOR_NODES_PORT: &str = "The GCS calls each raylet: see that it runs, give it a fixed port with --listen, and open \
    that port. Behind NAT, also set --advertise.";

/// Of all nodes, unless some are `named`.
pub async fn check(discovery: &Discovery, named: &[String]) -> anyhow::Result<Vec<Finding>> {
    let (addresses, _) = discovery.find(LARGEST_MESSAGE)?;
    let knocks = join_all(addresses.iter().map(knock)).await;
    if knocks.iter().all(Result::is_err) && discovery.gcs.is_none() && is_default_gcs(&addresses) && named.is_empty() {
        return Ok(vec![Check("ports", HERE).ok("no cluster runs here; to check another, pass --gcs")]);
    }
    let mut findings = Vec::from_iter(addresses.iter().zip(&knocks).map(|(address, knock)| port(address, knock)));
    if knocks.iter().all(Result::is_err) {
        return Ok(findings);
    }
    let enter = async {
        let client = Client::new(discovery).await?;
        anyhow::Ok((read_status(&client).await?, client))
    };
    let (status, client) = match enter.await {
        Ok((Some(status), client)) => (status, client),
        Ok((None, _)) => {
            findings
                .push(Check("access", HERE).ok("the GCS takes this node's token; a user's also checks the cluster"));
            return Ok(findings);
        }
        Err(error) => {
            findings.push(Check("access", HERE).failed(format!("{error:#}"), ""));
            return Ok(findings);
        }
    };
    findings.push(version(Check("versions", HERE), env!("CARGO_PKG_VERSION"), &status));
    let members = client.try_call(failover::LIST_MEMBERS, &ListMembersRequest {}).await.unwrap_or_default().members;
    findings.extend(members.iter().filter(|it| it.role() != MemberRole::Leader).map(|it| member(it, &status)));

    let mut nodes = choose_nodes(&client, named).await?;
    if nodes.is_empty() && status.ray.is_none() {
        let advice = "Start `raylet` on each machine, with the command that the GCS printed at its start.";
        findings.push(Check("nodes", "the GCS").failed("no node has joined", advice));
    }
    findings.extend(nodes.iter().flat_map(|it| node(it, &status)));
    nodes.retain(|node| node.state() == NodeState::Alive && node.failed_polls.is_empty() && node.fault.is_empty());
    if nodes.len() > MOST_PROBED {
        let detail = format!("commands were tried on {MOST_PROBED} nodes of {}", nodes.len());
        findings.push(Check("nodes", "the GCS").warning(detail, "Name others, as in `muster doctor gpu-7`."));
        nodes.truncate(MOST_PROBED);
    }
    findings.extend(probe::each(&client, &nodes).await);
    Ok(findings)
}

/// `None` with a node's token, which is valid and yet may read nothing.
async fn read_status(client: &Client) -> anyhow::Result<Option<Status>> {
    match client.try_call(cluster::GET_STATUS, &GetStatusRequest {}).await {
        Err(refusal) if refusal.code() == Code::PermissionDenied => {
            client.call(failover::AWAIT_LEADER, &AwaitLeaderRequest::default()).await.map(|_| None)
        }
        answer => answer.map(Some).map_err(|status| client.failure(status)),
    }
}

async fn knock(address: &Address) -> Result<(), String> {
    match tokio::time::timeout(PATIENCE, TcpStream::connect(address.to_string())).await {
        Ok(connected) => connected.map(drop).map_err(|error| error.to_string()),
        Err(_) => Err(format!("no answer in {}", text::span(PATIENCE))),
    }
}

fn port(address: &Address, knock: &Result<(), String>) -> Finding {
    let check = Check("ports", HERE);
    match knock {
        Ok(()) => check.ok(format!("it reaches the GCS at {address}")),
        Err(error) => check.failed(
            format!("it cannot reach the GCS at {address}: {error}"),
            &format!(
                "See that the GCS runs with --listen 0.0.0.0:{}, and that its firewall opens that port.",
                address.port()
            ),
        ),
    }
}

fn version(check: Check, own: &str, status: &Status) -> Finding {
    if own == status.version {
        return check.ok(format!("{own}, as the GCS"));
    }
    let own = if own.is_empty() { "unknown until its raylet is reloaded" } else { own };
    check.warning(format!("{own}, and the GCS that leads has {}", status.version), "Install one release everywhere.")
}

fn member(member: &GcsMember, status: &Status) -> Finding {
    match &*member.error {
        "" => version(Check("versions", &member.address), &member.version, status),
        error => Check("members", &member.address)
            .failed(error, "See its log, and that each member reaches every other's port."),
    }
}

/// Those that left on purpose are not missed.
async fn choose_nodes(client: &Client, named: &[String]) -> anyhow::Result<Vec<Node>> {
    if !named.is_empty() {
        return join_all(named.iter().map(|name| nodes::find(client, name))).await.into_iter().collect();
    }
    let mut nodes = nodes::all(client).await?;
    nodes.retain(|node| node.kind() == NodeKind::Muster && !node.superseded && !node.death.iter().any(has_left));
    Ok(nodes)
}

fn has_left(death: &Death) -> bool {
    matches!(death.cause(), DeathCause::Left | DeathCause::Removed)
}

fn node(node: &Node, status: &Status) -> Vec<Finding> {
    let check = |name| Check(name, &node.name);
    if let Some(death) = node.death.as_ref().filter(|death| has_left(death)) {
        return vec![check("nodes").failed(format!("it has left: {}", death.message), "Start its raylet.")];
    }
    let failed_poll = node.failed_polls.last().map(|poll| &poll.error);
    if let Some(why) = failed_poll.or(node.death.as_ref().map(|death| &death.message)) {
        return vec![
            check("ports").failed(format!("the GCS cannot reach it at {}: {why}", node.address), FOR_NODES_PORT),
        ];
    }
    let mut findings = vec![check("ports").ok("the GCS reaches it"), version(check("versions"), &node.version, status)];
    if !node.fault.is_empty() {
        findings
            .push(check("nodes").failed(format!("it takes no work, since {}", node.fault), "See its raylet's log."));
    }
    if node.state() == NodeState::Draining {
        let advice = "An admin can try a command there with `muster run --node NAME --on-drained`.";
        findings.push(check("nodes").warning(probe::not_checked("it is draining"), advice));
    }
    findings.push(match &*node.why_no_cgroups {
        "" => check("cgroups").ok("each command gets a cgroup"),
        why => check("cgroups").warning(format!("--memory is not enforced: {why}"), FOR_CGROUPS),
    });
    findings.extend(node.gpus.iter().filter(|gpu| !gpu.fault.is_empty()).map(|gpu| {
        let advice = "Reset it or reboot the machine; it takes work again once it is sound.";
        check("GPUs").failed(format!("GPU {}: {}", gpu.index, gpu.fault), advice)
    }));
    if node.gpus.iter().any(|gpu| gpu.uuid.is_empty()) {
        let detail = "a flag declares GPUs that NVML does not list, so their health and use are not watched";
        findings.push(check("GPUs").warning(detail, "Run `muster doctor` there."));
    } else if !node.gpus.is_empty() && node.gpus.iter().all(|gpu| gpu.fault.is_empty()) {
        findings.push(check("GPUs").ok(format!("{}, all sound", text::count(node.gpus.len(), "GPU"))));
    }
    findings
}
