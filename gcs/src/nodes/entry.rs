//! One node, and the form in which it is shown and stored.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use muster_common::resources::GPU;
use muster_common::{Address, Labels, NodeId, Resources, Time, labels, time};
use muster_proto::Word;
use muster_proto::store::NodeRecord;
use muster_proto::v1::{self, Death, DeathCause, FailedPoll, Gpu, NodeKind, NodeState};
use prost::Message;

use super::reports::{Latest, Report};
use crate::machine::{Row, Transition};

/// A node that takes no new work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drain {
    /// May be [`Time::NEVER`].
    pub deadline: Time,
    /// Whether the GCS ends the node's work at the deadline. To Ray's autoscaler, a deadline is only a forecast.
    pub is_enforced: bool,
}

impl Drain {
    pub fn by_operator(deadline: Time) -> Self {
        Self { deadline, is_enforced: true }
    }
}

/// What an operator has said of a machine, beside its [`Drain`]. It passes to the next node of the same name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Maintenance {
    pub drain_reason: String,
    /// With the reason for each. A device is known by its UUID if it has one, since a reboot may change its index.
    drained_gpus: BTreeMap<String, String>,
}

impl Maintenance {
    pub fn why_drained(&self, gpu: &Gpu) -> Option<&String> {
        self.drained_gpus.get(&Self::key(gpu))
    }

    /// With no `reason`, it is put back.
    pub fn set_drained(&mut self, gpu: &Gpu, reason: Option<String>) {
        match reason {
            Some(reason) => self.drained_gpus.insert(Self::key(gpu), reason),
            None => self.drained_gpus.remove(&Self::key(gpu)),
        };
    }

    /// Forgets the devices that have been taken out of the machine.
    pub fn keep_only(&mut self, gpus: &[Gpu]) {
        self.drained_gpus.retain(|key, _| gpus.iter().any(|gpu| Self::key(gpu) == *key));
    }

    fn key(gpu: &Gpu) -> String {
        if gpu.uuid.is_empty() { gpu.index.to_string() } else { gpu.uuid.clone() }
    }
}

#[derive(Clone, Debug)]
pub struct NodeEntry {
    pub id: NodeId,
    pub name: String,
    pub kind: NodeKind,
    /// Of its raylet, where that is known.
    pub version: String,
    pub address: Address,
    pub tls: bool,
    /// If not, it has one that the raylets of release 0.2.0 share, or none of the cluster's.
    pub certificate_names_the_node: bool,
    /// Where it reaches the GCS's machine, if it is on another.
    pub gcs_ip: Option<IpAddr>,
    /// Of the token that it joined with. Empty for the cluster's.
    pub token_id: String,
    /// As at joining; reports have the current figures.
    pub total: Resources,
    pub labels: Labels,
    pub joined_at_ms: u64,
    /// It outlasts the node, for its successor's sake.
    pub drain: Option<Drain>,
    pub maintenance: Maintenance,
    pub death: Option<Death>,
}

impl NodeEntry {
    /// One of Muster's own nodes, joining with its first report.
    pub fn joining(id: NodeId, name: String, address: Address, report: &Report, now: Time) -> Self {
        Self {
            id,
            name,
            kind: NodeKind::Muster,
            version: String::new(),
            address,
            tls: false,
            certificate_names_the_node: false,
            gcs_ip: None,
            token_id: String::new(),
            total: report.total.clone(),
            labels: report.labels.clone(),
            joined_at_ms: now.unix_ms(),
            drain: None,
            maintenance: Maintenance::default(),
            death: None,
        }
    }

    /// Stands in until the node has reported. It offers nothing.
    pub fn unheard(&self) -> Report {
        Report { total: self.total.clone(), labels: self.labels.clone(), ..Report::default() }
    }

    pub fn state(&self) -> NodeState {
        match (&self.death, self.drain) {
            (Some(_), _) => NodeState::Dead,
            (None, Some(_)) => NodeState::Draining,
            (None, None) => NodeState::Alive,
        }
    }

    /// When the GCS is to end its work, which may be [`Time::NEVER`].
    pub fn end_of_drain(&self) -> Time {
        match self.drain {
            Some(Drain { deadline, is_enforced: true }) => deadline,
            _ => Time::NEVER,
        }
    }

    pub fn was_removed(&self) -> bool {
        self.death.as_ref().is_some_and(|death| death.cause() == DeathCause::Removed)
    }

    /// Without what comes from reports and polls.
    pub fn describe(&self) -> v1::Node {
        v1::Node {
            id: self.id.to_string(),
            name: self.name.clone(),
            kind: self.kind.into(),
            version: self.version.clone(),
            state: self.state().into(),
            address: self.address.to_string(),
            total: self.total.to_map(),
            labels: self.labels.clone(),
            joined_at_ms: self.joined_at_ms,
            drain_deadline_at_ms: self.drain.map_or(0, |drain| drain.deadline.deadline_ms()),
            drain_reason: self.maintenance.drain_reason.clone(),
            death: self.death.clone(),
            ..v1::Node::default()
        }
    }

    pub fn describe_with(&self, latest: Option<Latest>, failed_polls: Vec<FailedPoll>) -> v1::Node {
        let (None, Some(Latest { report, confirmed })) = (&self.death, latest) else { return self.describe() };
        let with_drain = |gpu: &Gpu| Gpu { drained: self.maintenance.why_drained(gpu).cloned(), ..gpu.clone() };
        let gpus = Vec::from_iter(report.devices.iter().map(with_drain));
        let drained = gpus.iter().filter(|gpu| gpu.drained.is_some()).map(|gpu| gpu.index);
        let mut available = report.available.clone();
        available.set(GPU, available.get(GPU) - report.gpus.clone().set_aside(drained));
        v1::Node {
            gpus,
            total: report.total.to_map(),
            available: available.to_map_over(&report.total),
            labels: report.labels.clone(),
            report_age_ms: Some(time::millis(Time::now() - confirmed)),
            usage: report.usage,
            leases: report.runs().map(|run| run.to_string()).collect(),
            failed_polls,
            fault: report.fault.clone(),
            why_no_cgroups: report.why_no_cgroups.clone(),
            ..self.describe()
        }
    }

    pub fn transition(&self) -> Transition {
        let cause = match (&self.death, self.drain) {
            (Some(death), _) => death.message.clone(),
            (None, Some(_)) => "it takes no new work".into(),
            (None, None) => format!("it takes work at {}", self.address),
        };
        let is_expected = |death: &Death| matches!(death.cause(), DeathCause::Left | DeathCause::Removed);
        let is_failure = self.death.as_ref().is_some_and(|death| !is_expected(death));
        Transition {
            id: self.id.to_string(),
            name: self.name.clone(),
            state: self.state().word(),
            cause,
            owner: None,
            is_failure,
        }
    }

    /// The inverse of [`Row::encode`].
    pub fn restore(record: NodeRecord) -> anyhow::Result<Self> {
        let NodeRecord { node, tls, gcs_ip, drained, token_id, certificate_names_the_node, drained_gpus } = record;
        let node = node.unwrap_or_default();
        let deadline = Time::from_deadline_ms(node.drain_deadline_at_ms);
        Ok(Self {
            id: NodeId::from_hex(&node.id)?,
            kind: node.kind(),
            address: node.address.parse()?,
            tls,
            certificate_names_the_node,
            gcs_ip: gcs_ip.parse().ok(),
            token_id,
            joined_at_ms: node.joined_at_ms,
            drain: (drained || node.state() == NodeState::Draining).then_some(Drain::by_operator(deadline)),
            maintenance: Maintenance { drain_reason: node.drain_reason, drained_gpus },
            name: node.name,
            version: node.version,
            total: Resources::nearest(node.total),
            labels: node.labels,
            death: node.death,
        })
    }
}

impl Row for NodeEntry {
    fn encode(&self) -> Bytes {
        let gcs_ip = self.gcs_ip.map(|ip| ip.to_string()).unwrap_or_default();
        let record = NodeRecord {
            node: Some(self.describe()),
            tls: self.tls,
            gcs_ip,
            drained: self.drain.is_some(),
            token_id: self.token_id.clone(),
            certificate_names_the_node: self.certificate_names_the_node,
            drained_gpus: self.maintenance.drained_gpus.clone(),
        };
        record.encode_to_vec().into()
    }

    fn name(&self) -> (&str, u64) {
        (&self.name, self.joined_at_ms)
    }

    fn bytes(&self) -> usize {
        let labels = labels::heap_bytes(&self.labels);
        let death = self.death.as_ref().map_or(0, Death::encoded_len);
        size_of::<Self>() + self.name.len() + self.total.heap_bytes() + labels + death
    }
}

/// A death that needs no evidence.
pub fn death(cause: DeathCause, message: &str, now: Time) -> Death {
    Death { cause: cause.into(), died_at_ms: now.unix_ms(), message: message.into(), evidence: Vec::new() }
}
