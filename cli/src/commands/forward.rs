//! `muster forward`: one address that always leads to the leader.
//!
//! It copies bytes, so TLS and the token pass through untouched. When the leader changes it resets every connection,
//! which a machine that has vanished never does, and without which Ray's clients wait for minutes.

use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::discovery::Discovery;
use muster_common::logging::Logging;
use muster_common::rpc::{self, Channel, Dialer, Plaintext, leader};
use muster_common::{Address, Addresses, Token, process};
use muster_proto::v1::{AwaitLeaderRequest, failover};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

const MAX_CONNECTIONS: usize = 16_384;
const REPLY_LIMIT: usize = 4 << 10;
const BUFFER_BYTES: usize = 32 << 10;
const PAUSE: Duration = Duration::from_millis(200);

/// Give Ray's clients on this machine one address that follows the leader
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  muster forward --listen 127.0.0.2:6379 --gcs head-1:6379,head-2:6379\n\nThen: ray start --address 127.0.0.2:6379 --node-ip-address THIS_MACHINES_ADDRESS"
)]
pub struct Forward {
    /// The address to give `ray start --address`; Ray replaces 127.0.0.1 with the node's own, so use 127.0.0.2
    #[arg(long, value_name = "ADDR")]
    listen: Address,

    #[command(flatten)]
    logging: Logging,
}

impl Forward {
    pub async fn run(self, discovery: &Discovery) -> anyhow::Result<()> {
        self.logging.start("info");
        process::raise_descriptor_limit();
        let members = discovery.gcs.as_ref().context("name the GCSs to forward to, with --gcs A,B,C")?;
        ensure!(!members.contains(&self.listen), "--listen is among --gcs, so it would forward to itself");
        let listener = rpc::Listener::bind(&self.listen).await?.into_socket();
        tracing::info!(address = %listener.local_addr()?, %members, "forwarding");
        let leader = watch::Sender::new(None);
        tokio::select! {
            never = keep_following(members, dialers(discovery)?, &leader) => never,
            never = keep_accepting(listener, &leader) => never,
            _ = process::stop_signal() => Ok(()),
        }
    }
}

/// The ways in which the GCS may let itself be asked who leads. None sends a token to one that has not proved itself,
/// unless the flags say so.
fn dialers(discovery: &Discovery) -> anyhow::Result<Vec<Dialer>> {
    let (_, as_told) = discovery.find(REPLY_LIMIT)?;
    let tokens =
        [Token::of_ray(|name| std::env::var(name).ok()).ok().flatten(), as_told.token.clone()].into_iter().flatten();
    let with =
        |token: Token| [Dialer::between_members(token.clone()), Dialer { token: Some(token), ..as_told.clone() }];
    let anonymous = Dialer { token: None, plaintext: Plaintext::Anywhere, ..as_told.clone() };
    Ok(tokens.flat_map(with).chain([anonymous]).collect())
}

async fn keep_following(members: &Addresses, dialers: Vec<Dialer>, current: &watch::Sender<Option<Address>>) -> ! {
    let channels = |dialer: &Dialer| Vec::from_iter(members.iter().map(|member| dialer.channel(member.clone())));
    let ways = Vec::from_iter(dialers.iter().map(channels));
    let mut has_complained = false;
    let mut way = 0;
    loop {
        match leader::find(&ways[way]).await {
            Ok((member, leadership)) => {
                has_complained = false;
                follow(&ways[way], member, leadership.term, current).await;
            }
            Err(status) => {
                if !rpc::is_explained(&status) && !rpc::was_refused(&status) {
                    way = (way + 1) % ways.len();
                }
                if way == 0 || rpc::is_explained(&status) || rpc::was_refused(&status) {
                    if !std::mem::replace(&mut has_complained, true) {
                        tracing::warn!(cause = status.message(), "found no leader, so connections wait");
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }
}

/// Returns when the member that it forwards to has gone, and no other has taken its place yet.
async fn follow<'a>(
    members: &'a [Channel],
    mut member: &'a Channel,
    mut term: u64,
    current: &watch::Sender<Option<Address>>,
) {
    loop {
        tracing::info!(to = %member.address(), term, "found the leader");
        current.send_replace(Some(member.address()));
        let gone = async {
            let request = AwaitLeaderRequest { other_than_term: term };
            while !member.call(failover::AWAIT_LEADER, &request).await.is_err_and(|status| !rpc::is_explained(&status))
            {
                tokio::time::sleep(PAUSE).await;
            }
        };
        tokio::select! {
            (next, leadership) = leader::successor(members, term) => (member, term) = (next, leadership.term),
            () = gone => return drop(current.send_replace(None)),
        }
    }
}

async fn keep_accepting(listener: TcpListener, leader: &watch::Sender<Option<Address>>) -> ! {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((client, _)) => _ = connections.spawn(copy(client, leader.subscribe())),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(PAUSE).await;
                }
            },
        }
    }
}

async fn copy(mut client: TcpStream, mut leader: watch::Receiver<Option<Address>>) -> anyhow::Result<()> {
    let found = tokio::time::timeout(leader::ELECTION_PATIENCE, leader.wait_for(Option::is_some)).await;
    let address = found??.clone().context("there is a leader")?;
    let copying = async {
        let mut server = TcpStream::connect((address.host(), address.port())).await?;
        [&client, &server].into_iter().try_for_each(rpc::tune)?;
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES).await
    };
    tokio::select! {
        copied = copying => Ok(copied.map(drop)?),
        changed = leader.changed() => Ok(changed?),
    }
}
