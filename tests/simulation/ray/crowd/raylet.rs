//! A raylet that chooses nodes by its own copy of the others' views, subtracts from that copy, queues and refuses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_common::Time;
use muster_ray::ids::NodeId;

use crate::ray::raylet::CPUS;

/// Between 3 and 6 s after an edit, a raylet goes back to the last view that it received.
const EDITS_LAST: Duration = Duration::from_secs(6);

pub struct Raylet<Lease> {
    pub id: NodeId,
    pub stream: u64,
    pub free: u64,
    /// Since its last view, though it may have changed back.
    pub has_changed: bool,
    /// When it sent each version of its view.
    pub reported_at: Vec<Time>,
    pub copies: BTreeMap<NodeId, Copy>,
    pub queue: Vec<Request<Lease>>,
    /// Whether the queue may have a different outcome than when it was last gone through.
    pub has_news: bool,
}

pub struct Copy {
    pub version: i64,
    free: u64,
    subtracted: u64,
    edited_at: Time,
}

pub struct Request<Lease> {
    pub lease: Lease,
    pub cpus: u64,
    pub grant_or_reject: bool,
}

pub enum Verdict {
    Granted,
    Referred(NodeId),
    Refused,
}

impl<Lease> Raylet<Lease> {
    pub fn new(id: NodeId, stream: u64) -> Self {
        let (reported_at, copies, queue) = Default::default();
        Self { id, stream, free: CPUS, has_changed: true, reported_at, copies, queue, has_news: false }
    }

    pub fn on_view(&mut self, origin: NodeId, version: i64, free: u64) {
        if self.copies.get(&origin).is_none_or(|copy| copy.version < version) {
            self.copies.insert(origin, Copy { version, free, subtracted: 0, edited_at: Time::NEVER });
            self.has_news = true;
        }
    }

    pub fn undo_old_edits(&mut self, now: Time) {
        for copy in self.copies.values_mut().filter(|copy| copy.edited_at + EDITS_LAST <= now) {
            (copy.subtracted, copy.edited_at, self.has_news) = (0, Time::NEVER, true);
        }
    }

    pub fn set_free(&mut self, free: u64) {
        (self.free, self.has_changed, self.has_news) = (free, true, true);
    }

    pub fn waiting_shapes(&self) -> BTreeSet<u64> {
        self.queue.iter().map(|request| request.cpus).collect()
    }

    /// What fits nowhere that it knows of stays in the queue.
    pub fn decide(&mut self, now: Time) -> Vec<(Request<Lease>, Verdict)> {
        let mut decided = Vec::new();
        if !std::mem::take(&mut self.has_news) {
            return decided;
        }
        for request in std::mem::take(&mut self.queue) {
            // The first that fits, so that raylets with the same views all choose the same node.
            let other = self.copies.iter_mut().find(|(_, copy)| copy.free - copy.subtracted >= request.cpus);
            let verdict = match other {
                _ if self.free >= request.cpus => {
                    self.set_free(self.free - request.cpus);
                    Verdict::Granted
                }
                Some(_) if request.grant_or_reject => Verdict::Refused,
                Some((node, copy)) => {
                    (copy.subtracted, copy.edited_at) = (copy.subtracted + request.cpus, now);
                    Verdict::Referred(*node)
                }
                None => {
                    self.queue.push(request);
                    continue;
                }
            };
            decided.push((request, verdict));
        }
        decided
    }
}
