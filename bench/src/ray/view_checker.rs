//! The check on a simulated fleet: every view that was sent, against every view that arrived.

use std::time::Instant;

use anyhow::{Context, ensure};
use prost::encoding::{decode_key, decode_varint};

/// Only so many nodes time what they receive, which keeps the generator's own cost down.
const OBSERVERS: usize = 16;

/// What every node has sent, and what every node holds, by index.
pub struct ViewChecker {
    pub sent_at: Vec<Vec<Instant>>,
    held: Vec<Vec<i32>>,
    pub known: Vec<Vec<bool>>,
    /// In ms, for each change that was made from this time on.
    pub staleness: Option<(Instant, Vec<f64>)>,
}

impl ViewChecker {
    pub fn new(size: usize) -> Self {
        Self {
            sent_at: vec![Vec::new(); size],
            held: vec![vec![-1; size]; size],
            known: vec![vec![false; size]; size],
            staleness: None,
        }
    }

    /// Whether every node knows of every other, and holds its last view.
    pub fn are_in_step(&self) -> bool {
        let is_current = |(receiver, versions): (usize, &Vec<i32>)| {
            (0..versions.len())
                .all(|origin| origin == receiver || versions[origin] + 1 == self.sent_at[origin].len() as i32)
        };
        self.held.iter().enumerate().all(is_current) && self.known.iter().flatten().all(|is_known| *is_known)
    }

    /// Reads only each message's version and origin, and allocates nothing: a fleet receives millions a second.
    pub fn receive(&mut self, receiver: usize, mut batch: &[u8]) -> anyhow::Result<()> {
        let now = Instant::now();
        while !batch.is_empty() {
            decode_key(&mut batch)?;
            let mut message = delimited(&mut batch)?;
            let mut version = 0;
            let mut origin = receiver;
            while !message.is_empty() {
                match decode_key(&mut message)?.0 {
                    1 => version = decode_varint(&mut message)? as i32,
                    3 => _ = delimited(&mut message)?,
                    4 => origin = index_of(delimited(&mut message)?)?,
                    _ => anyhow::bail!("a message came that no node sent"),
                }
            }
            ensure!(origin != receiver, "a view was echoed to its origin");
            let before = std::mem::replace(&mut self.held[receiver][origin], version);
            ensure!(before < version, "a view came after a newer one");
            // Staleness is the time until a change, or a later one, is held. So skipped versions count too.
            let is_observer = receiver.is_multiple_of(self.held.len().div_ceil(OBSERVERS));
            if is_observer && let Some((since, samples)) = &mut self.staleness {
                let changes =
                    self.sent_at[origin][(before + 1) as usize..=version as usize].iter().filter(|sent| *sent >= since);
                samples.extend(changes.map(|sent| (now - *sent).as_secs_f64() * 1e3));
            }
        }
        Ok(())
    }
}

fn delimited<'a>(bytes: &mut &'a [u8]) -> anyhow::Result<&'a [u8]> {
    let length = decode_varint(bytes)? as usize;
    bytes.split_off(..length).context("a message is cut short")
}

pub fn index_of(node: &[u8]) -> anyhow::Result<usize> {
    Ok(u32::from_le_bytes(*node.first_chunk().context("a node's id is too short")?) as usize)
}
