//! The check on a simulated fleet: every view that was sent, against every view that arrived.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, ensure};
use muster_common::NodeId;
use muster_ray::syncer::Framing;
use prost::encoding::{decode_key, decode_varint};

/// Follows the index in a simulated node's id, and tells it from a real one.
const SIMULATED: &[u8] = b"simulate";

/// What every node has sent, and what every node holds, by index.
pub struct ViewChecker {
    pub sent_at: Vec<Vec<Instant>>,
    pub held: Vec<Vec<i32>>,
    pub known: Vec<Vec<bool>>,
    /// Only a few nodes time what they receive, which keeps the generator's own cost down.
    pub observers: BTreeMap<usize, Staleness>,
}

/// The time until a change, or a later one, is held. So skipped versions count too.
pub struct Staleness {
    pub since: Instant,
    /// One for each change that was made since.
    pub ms: Vec<f64>,
}

impl ViewChecker {
    pub fn new(size: usize) -> Self {
        Self {
            sent_at: vec![Vec::new(); size],
            held: vec![vec![-1; size]; size],
            known: vec![vec![false; size]; size],
            observers: BTreeMap::new(),
        }
    }

    /// Whether the node knows of every other, and holds its last view.
    pub fn is_in_step(&self, receiver: usize) -> bool {
        let is_last = |(origin, version): (usize, &i32)| version + 1 == self.sent_at[origin].len() as i32;
        self.held[receiver].iter().enumerate().all(|held| held.0 == receiver || is_last(held))
            && !self.known[receiver].contains(&false)
    }

    pub fn receive(&mut self, receiver: usize, mut received: &[u8], framing: Framing) -> anyhow::Result<()> {
        if framing == Framing::Singles {
            return self.receive_one(receiver, received);
        }
        while !received.is_empty() {
            decode_key(&mut received)?;
            self.receive_one(receiver, delimited(&mut received)?)?;
        }
        Ok(())
    }

    /// Reads only the version and the origin, and allocates nothing: a fleet receives millions a second.
    fn receive_one(&mut self, receiver: usize, mut message: &[u8]) -> anyhow::Result<()> {
        let (mut version, mut origin) = (0, None);
        while !message.is_empty() {
            match decode_key(&mut message)?.0 {
                1 => version = decode_varint(&mut message)? as i32,
                2 => _ = decode_varint(&mut message)?,
                3 => _ = delimited(&mut message)?,
                4 => origin = index_of(delimited(&mut message)?),
                _ => anyhow::bail!("a message came that no node sent"),
            }
        }
        let Some(origin) = origin else { return Ok(()) };
        ensure!(origin != receiver, "a view was echoed to its origin");
        let before = std::mem::replace(&mut self.held[receiver][origin], version);
        ensure!(before <= version, "a view came after a newer one");
        if let Some(Staleness { since, ms }) = self.observers.get_mut(&receiver) {
            let changes = &self.sent_at[origin][(before + 1) as usize..(version + 1) as usize];
            let now = Instant::now();
            ms.extend(changes.iter().filter(|sent| *sent >= since).map(|sent| (now - *sent).as_secs_f64() * 1e3));
        }
        Ok(())
    }
}

fn delimited<'a>(bytes: &mut &'a [u8]) -> anyhow::Result<&'a [u8]> {
    let length = decode_varint(bytes)? as usize;
    bytes.split_off(..length).context("a message is cut short")
}

pub fn id_for(index: usize) -> NodeId {
    let mut id = NodeId::random();
    id.0[..4].copy_from_slice(&(index as u32).to_le_bytes());
    id.0[4..][..SIMULATED.len()].copy_from_slice(SIMULATED);
    id
}

/// `None` for a real node.
pub fn index_of(node: &[u8]) -> Option<usize> {
    let (index, rest) = node.split_first_chunk()?;
    rest.starts_with(SIMULATED).then(|| u32::from_le_bytes(*index) as usize)
}
