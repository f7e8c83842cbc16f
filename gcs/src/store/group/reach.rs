//! Comparing how many of some nodes each member can connect to.

use std::time::Duration;

use futures_util::future::join_all;
use muster_common::{Address, require};
use muster_proto::store::{ReachReply, ReachRequest, peer};
use tokio::net::TcpStream;
use tonic::Status;

use super::member::Member;

/// The most addresses in one comparison.
pub const REACH_SAMPLE: usize = 32;
/// Time for a lost packet to be sent again.
const CONNECT_DEADLINE: Duration = Duration::from_millis(1500);

/// How many of the addresses could not be connected to.
pub struct Misses {
    pub own: usize,
    /// Of the healthy successor that missed the fewest. A member of release 0.2.0 cannot be asked.
    pub best_other: Option<(Address, usize)>,
}

pub async fn compare_reach(member: &Member, addresses: &[Address]) -> Misses {
    let request = &ReachRequest { addresses: addresses.iter().map(Address::to_string).collect() };
    let ask = async |successor: Address| {
        let (channel, deadline) = (member.channel_to(&successor), CONNECT_DEADLINE + member.lease.length);
        let reply = channel.call_within(deadline, peer::REACH, request).await.ok()?;
        Some((successor, reply.missed as usize))
    };
    let successors = member.healthy_successors().into_iter().filter_map(|it| it.address.parse().ok());
    let (own, others) = tokio::join!(count_missed(addresses), join_all(successors.map(ask)));
    Misses { own, best_other: others.into_iter().flatten().min_by_key(|(_, missed)| *missed) }
}

pub(super) async fn answer(request: ReachRequest) -> Result<ReachReply, Status> {
    require!(request.addresses.len() <= REACH_SAMPLE, "it has more than {REACH_SAMPLE} addresses");
    let addresses = request.addresses.iter().map(|address| address.parse()).collect::<Result<Vec<Address>, _>>()?;
    Ok(ReachReply { missed: count_missed(&addresses).await as u32 })
}

async fn count_missed(addresses: &[Address]) -> usize {
    let connects = async |address: &Address| {
        let connecting = async { TcpStream::connect(&address.resolve().await?[..]).await };
        matches!(tokio::time::timeout(CONNECT_DEADLINE, connecting).await, Ok(Ok(_)))
    };
    join_all(addresses.iter().map(connects)).await.into_iter().filter(|has_connected| !has_connected).count()
}
