//! Whether one node's failed polls amount to its death.
//!
//! Durations called `active` are readings of the [`super::stalls::StallClock`], which stops whenever the GCS
//! itself is stalled.

use std::time::Duration;

use muster_common::time::backoff;
use muster_common::{Time, rpc, text};
use muster_proto::v1::{Death, DeathCause, FailedPoll};
use tonic::Status;

use super::{Outcome, Policy};

/// A closed port is good evidence, but a firewall that is being reloaded gives the same for a moment.
const CRASH_AFTER: Duration = Duration::from_secs(3);
const CRASH_RETRY: Duration = Duration::from_millis(500);
const MAX_EVIDENCE: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Dead when silent for this long, or sooner if the process is plainly gone.
    Silence(Duration),
    /// Dead after this many failures in a row, or sooner if the process is plainly gone.
    FailureThreshold(u32),
    /// Dead after this many failures in a row, whatever they were and however the fleet fares.
    ExactFailureThreshold(u32),
    /// This call says nothing of life.
    Never,
}

impl Rule {
    pub fn is_exact(self) -> bool {
        matches!(self, Self::ExactFailureThreshold(_))
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    /// The machine answered, and the node's process is not there.
    pub is_gone: bool,
    pub error: String,
}

impl From<Status> for Outcome {
    fn from(status: Status) -> Self {
        if rpc::was_not_sent(&status) {
            return Self::NotSent;
        }
        let is_gone = rpc::was_refused(&status) || rpc::was_another_process(&status);
        let error = if status.message().is_empty() { status.code().description() } else { status.message() };
        Self::Failed(Failure { is_gone, error: text::clipped(error, 200).to_owned() })
    }
}

pub struct Detector {
    pub rule: Rule,
    last_heard: Duration,
    failures: u32,
    /// How many of the failures found the process gone, and since when all of them have.
    gone: u32,
    gone_since: Option<Duration>,
    evidence: Vec<FailedPoll>,
}

impl Detector {
    pub fn new(rule: Rule, active: Duration) -> Self {
        Self { rule, last_heard: active, failures: 0, gone: 0, gone_since: None, evidence: Vec::new() }
    }

    pub fn is_silent(&self) -> bool {
        self.failures > 0 && self.rule != Rule::Never
    }

    pub fn silence(&self, active: Duration) -> Duration {
        active - self.last_heard
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn evidence(&self) -> &[FailedPoll] {
        &self.evidence
    }

    pub fn on_heard(&mut self, active: Duration) {
        *self = Self::new(self.rule, active.max(self.last_heard));
    }

    /// The time that a node in good standing waited for a slot is the GCS's silence, not the node's.
    pub fn excuse(&mut self, wait: Duration, active: Duration) {
        if self.failures == 0 {
            self.last_heard = (self.last_heard + wait).min(active);
        }
    }

    pub fn on_failure(&mut self, Failure { is_gone, error }: Failure, active: Duration, now: Time) {
        self.failures = self.failures.saturating_add(1);
        self.gone = self.gone.saturating_add(is_gone.into());
        self.gone_since = if is_gone { self.gone_since.or(Some(active)) } else { None };
        if self.evidence.len() == MAX_EVIDENCE {
            self.evidence.remove(1);
        }
        self.evidence.push(FailedPoll { failed_at_ms: now.unix_ms(), error });
    }

    /// `leniency` multiplies every threshold. One failure alone is never enough, unless the user has said so.
    pub fn verdict(&self, active: Duration, now: Time, leniency: u32) -> Option<Death> {
        let silence = self.silence(active);
        let crashed = |after: Duration| self.gone_since.is_some_and(|since| active - since >= after * leniency);
        let is_dead = match self.rule {
            Rule::Silence(timeout) => {
                self.failures > 1 && (silence >= timeout * leniency || crashed(CRASH_AFTER.min(timeout / 2)))
            }
            // Refusals are retried quickly, so they do not count towards the threshold.
            Rule::FailureThreshold(limit) => self.failures - self.gone >= limit * leniency || crashed(CRASH_AFTER),
            Rule::ExactFailureThreshold(limit) => self.failures >= limit,
            Rule::Never => false,
        };
        if !is_dead {
            return None;
        }
        let last = &self.evidence.last().expect("a death takes a failure").error;
        let (cause, finding) = match self.gone_since {
            Some(_) => (DeathCause::Crashed, "its process is gone"),
            None => (DeathCause::Silent, "it stopped answering"),
        };
        let polls = text::count(self.failures as usize, "poll");
        let span = text::span(silence);
        let message = format!("{finding}: {polls} failed in {span}, the last with: {last}");
        Some(Death { cause: cause.into(), died_at_ms: now.unix_ms(), message, evidence: self.evidence.clone() })
    }

    pub fn retry_delay(&self, policy: &Policy, active: Duration, rng: &mut fastrand::Rng) -> Duration {
        match self.rule {
            Rule::FailureThreshold(_) if self.gone_since.is_some() => CRASH_RETRY.min(policy.period),
            Rule::FailureThreshold(_) | Rule::ExactFailureThreshold(_) => policy.period,
            Rule::Silence(_) | Rule::Never => {
                let longest =
                    if self.gone_since.is_some() { CRASH_RETRY.max(policy.period) } else { policy.idle_period };
                // Jitter, so that nodes that failed together are not retried together.
                let delay = backoff(policy.period, self.failures, longest).mul_f64(1.0 - rng.f64() / 4.0);
                delay.min(self.time_left(active).unwrap_or(delay))
            }
        }
    }

    /// The last poll is cut short, so that the verdict comes on time.
    pub fn deadline(&self, usual: Duration, active: Duration) -> Duration {
        match self.time_left(active) {
            Some(left) if self.failures > 0 => left.clamp(usual / 4, usual),
            _ => usual,
        }
    }

    fn time_left(&self, active: Duration) -> Option<Duration> {
        let Rule::Silence(timeout) = self.rule else { return None };
        (self.last_heard + timeout).checked_sub(active)
    }
}
