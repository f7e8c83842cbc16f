//! What has been heard from nodes, and awaits the machine. It keeps only the latest of each, so it cannot grow.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use muster_common::NodeId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::machine::Driver;
use crate::nodes::reports::Report;
use crate::runs::machine::Runs;

/// Keeps one turn short.
const NODES_PER_TURN: usize = 64;

#[derive(Default)]
struct News {
    report: Option<Arc<Report>>,
    is_answering: Option<bool>,
}

#[derive(Default)]
struct Unread {
    news: HashMap<NodeId, News>,
    /// In order of arrival.
    nodes: VecDeque<NodeId>,
}

#[derive(Default)]
pub struct Inbox {
    unread: Mutex<Unread>,
    arrived: Notify,
}

impl Inbox {
    pub fn add_report(&self, node: NodeId, report: Arc<Report>) {
        self.add(node, |news| {
            if news.report.as_ref().is_none_or(|unread| unread.version < report.version) {
                news.report = Some(report);
            }
        });
    }

    pub fn add_contact(&self, node: NodeId, is_answering: bool) {
        self.add(node, |news| news.is_answering = Some(is_answering));
    }

    /// One turn takes the news of many nodes.
    pub async fn keep_delivering(self: Arc<Self>, machine: Arc<Driver<Runs>>) {
        loop {
            let unread = self.take_some();
            if unread.is_empty() {
                self.arrived.notified().await;
                continue;
            }
            machine.on_event(|runs, turn| {
                for (node, News { report, is_answering }) in unread {
                    if let Some(report) = report {
                        runs.on_report(node, report, turn);
                    }
                    if let Some(is_answering) = is_answering {
                        runs.on_contact(node, is_answering, turn);
                    }
                }
                runs.refill(turn);
            });
            tokio::task::yield_now().await;
        }
    }

    fn add(&self, node: NodeId, change: impl FnOnce(&mut News)) {
        let Unread { news, nodes } = &mut *self.unread.lock();
        change(news.entry(node).or_insert_with(|| {
            nodes.push_back(node);
            News::default()
        }));
        self.arrived.notify_one();
    }

    fn take_some(&self) -> Vec<(NodeId, News)> {
        let Unread { news, nodes } = &mut *self.unread.lock();
        nodes.drain(..nodes.len().min(NODES_PER_TURN)).filter_map(|node| news.remove_entry(&node)).collect()
    }
}
