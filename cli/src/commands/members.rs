//! `muster members`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::FutureExt;
use futures_util::future::select_ok;
use muster_common::discovery::Discovery;
use muster_common::rpc::LARGEST_MESSAGE;
use muster_common::{Address, files};
use muster_gcs::store::group;
use muster_proto::Word;
use muster_proto::v1::*;

use super::Format;
use super::status::describe_heads;
use crate::client::Client;
use crate::terminal::{self, note};

const EXAMPLES: &str = "\
Examples:
  muster members
  muster members add gcs-4:7379
  muster members handover
  muster members recover --data-dir /var/lib/muster";

const RECOVERY: &str = "\
Stop every member that is left, and run this on the one that was furthest ahead. Then start it alone, or with --members
beside two new ones. It may lack the last writes, so waiting runs are held until `muster release`. The lost members must
never start again on their old data: two of them would make a second cluster.";

const PAUSE: Duration = Duration::from_millis(100);

/// Show the GCS's members, with each one's role, lag and version, or change them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Members {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a GCS that has been started with --members and an empty data directory, and wait until it has caught up
    Add {
        /// Its host and port
        #[arg(value_parser = Address::of_gcs)]
        address: Address,
    },
    /// Take a member out of the group
    Remove {
        /// Its host and port
        #[arg(value_parser = Address::of_gcs)]
        address: Address,
    },
    /// Make another member the leader
    Handover {
        /// [default: the one that is furthest ahead]
        #[arg(value_parser = Address::of_gcs)]
        address: Option<Address>,
    },
    /// Turn one stopped member's data into a cluster of its own, when a majority is lost for good
    #[command(after_help = RECOVERY)]
    Recover {
        /// [default: ~/.muster/gcs]
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
}

impl Members {
    pub async fn run(self, discovery: &Discovery) -> anyhow::Result<()> {
        let named = |address: &Address| MemberRef { address: address.to_string() };
        match self.action {
            None => {
                let (client, members) = list(discovery).await?;
                let has_leader = members.iter().any(|member| member.role() == MemberRole::Leader);
                show(members, &self.format)?;
                if has_leader && !self.format.json {
                    show_heads(&client).await?;
                }
                return Ok(());
            }
            Some(Action::Add { address }) => {
                let client = Client::new(discovery).await?;
                client.call(failover::ADD_MEMBER, &named(&address)).await?;
                await_vote(&client, &address).await?;
                note(format_args!("{address} is a member, and has caught up."));
            }
            Some(Action::Remove { address }) => {
                Client::new(discovery).await?.call(failover::REMOVE_MEMBER, &named(&address)).await?;
                note(format_args!("{address} is no longer a member, and can be stopped."));
            }
            Some(Action::Handover { address }) => {
                let client = Client::new(discovery).await?;
                let leader = hand_over(&client, address.as_ref().map(named).unwrap_or_default()).await?;
                note(format_args!("{leader} leads."));
            }
            Some(Action::Recover { data_dir }) => {
                let directory = data_dir.unwrap_or_else(|| files::home().join("gcs"));
                group::recover(&directory)?;
                note(format_args!("{} now holds a cluster of its own. Start a GCS on it.", directory.display()));
                return Ok(());
            }
        }
        if self.format.json {
            terminal::json(&list(discovery).await?.1)?;
        }
        Ok(())
    }
}

/// From the leader, or if there is none, from any member that answers.
async fn list(discovery: &Discovery) -> anyhow::Result<(Client, Vec<GcsMember>)> {
    let (addresses, _) = discovery.find(LARGEST_MESSAGE)?;
    let ask = |gcs, delay| async move {
        tokio::time::sleep(delay).await;
        let client = Client::new(&Discovery { gcs, ..discovery.clone() }).await?;
        let members = client.call(failover::LIST_MEMBERS, &ListMembersRequest {}).await?.members;
        anyhow::Ok((client, members))
    };
    let mut answers = vec![ask(discovery.gcs.clone(), Duration::ZERO).boxed_local()];
    if addresses.len() > 1 {
        answers.extend(addresses.iter().map(|one| ask(Some(one.clone().into()), Duration::from_secs(1)).boxed_local()));
    }
    Ok(select_ok(answers).await?.0)
}

fn show(members: Vec<GcsMember>, format: &Format) -> std::io::Result<()> {
    if format.json {
        return terminal::json(&members);
    }
    let row = |member: GcsMember| {
        let (role, lag) = (member.role().word(), member.lag.map(|lag| lag.to_string()).unwrap_or_default());
        let store_format = member.format.map(|format| format.to_string()).unwrap_or_default();
        [member.address, role, lag, member.version, store_format, member.error]
    };
    terminal::table(["ADDRESS", "ROLE", "LAG", "VERSION", "FORMAT", "NOTE"], members.into_iter().map(row))
}

async fn show_heads(client: &Client) -> std::io::Result<()> {
    let status = client.try_call(cluster::GET_STATUS, &GetStatusRequest {}).await;
    match status.ok().and_then(|status| status.ray?.heads) {
        Some(heads) => terminal::line(format_args!("Ray's heads: {}.", describe_heads(&heads))),
        None => Ok(()),
    }
}

async fn await_vote(client: &Client, address: &Address) -> anyhow::Result<()> {
    loop {
        let members = client.call(failover::LIST_MEMBERS, &ListMembersRequest {}).await?.members;
        let member = members.iter().find(|member| member.address == address.to_string());
        match member.map(|member| (member.role(), &member.error)) {
            Some((MemberRole::Leader | MemberRole::Follower, _)) => return Ok(()),
            Some((MemberRole::Unreachable, error)) => bail!("{address} was added, but does not answer: {error}"),
            _ => tokio::time::sleep(PAUSE).await,
        }
    }
}

/// Returns who leads afterwards.
async fn hand_over(client: &Client, wanted: MemberRef) -> anyhow::Result<String> {
    let before = client.call(failover::AWAIT_LEADER, &AwaitLeaderRequest::default()).await?;
    let chosen = client.call(failover::HAND_OVER, &wanted).await?.address;
    if chosen == before.address {
        return Ok(chosen);
    }
    let successor = async {
        loop {
            match client.try_call(failover::AWAIT_LEADER, &AwaitLeaderRequest { other_than_term: before.term }).await {
                Ok(leadership) => return anyhow::Ok(leadership.address),
                Err(status) => client.ride_out(status).await?,
            }
        }
    };
    let leader = tokio::time::timeout(Duration::from_secs(60), successor).await.ok();
    let leader = leader.context("the leader has stepped down, and no other serves yet; see `muster members`")??;
    anyhow::ensure!(leader == chosen || wanted.address.is_empty(), "{chosen} did not take over; {leader} leads");
    Ok(leader)
}
