//! When a running command is warned, and when it is stopped.

use std::time::Duration;

use muster_proto::v1::Warning;
use rustix::process::Signal;
use tokio::time::Instant;

use super::protocol::ExecSpec;

/// A program that has only just started may yet come to handle its warning. Beyond this, a notice would help nobody.
const UNHEARD_NOTICE: Duration = Duration::from_secs(3);

pub struct Timetable {
    /// Later by each pause, which so uses up none of the time limit.
    began: Instant,
    time_limit: Option<Duration>,
    warning: Option<Warning>,
    /// When it was told to stop.
    notice_given: Option<Instant>,
    /// It is owed a warning, which no process has handled yet.
    pub owes_warning: bool,
    was_warned_of_limit: bool,
}

#[derive(Debug, PartialEq)]
pub enum Due {
    Warning,
    TimeLimit(Duration),
    EndOfNotice,
}

impl Timetable {
    pub fn new(spec: &ExecSpec, now: Instant) -> Self {
        let time_limit = spec.time_limit_ms.map(Duration::from_millis);
        Self {
            began: now,
            time_limit,
            warning: spec.warning,
            notice_given: None,
            owes_warning: false,
            was_warned_of_limit: false,
        }
    }

    pub fn signal(&self) -> Option<Signal> {
        Signal::from_named_raw(self.warning?.signal as i32)
    }

    /// The limit that it has been warned of, if it has.
    pub fn imminent_limit(&self) -> Option<Duration> {
        self.time_limit.filter(|_| self.was_warned_of_limit)
    }

    pub fn on_paused_for(&mut self, pause: Duration) {
        self.began += pause;
    }

    pub fn set_time_limit(&mut self, limit: Duration, now: Instant) {
        self.time_limit = Some(limit);
        self.was_warned_of_limit &= self.warning_at().is_some_and(|at| at <= now);
    }

    /// Only the first counts.
    pub fn give_notice(&mut self, now: Instant) {
        self.owes_warning |= self.notice_given.is_none();
        self.notice_given.get_or_insert(now);
    }

    pub fn next(&self) -> Option<Instant> {
        let warning_at = self.warning_at().filter(|_| !self.was_warned_of_limit);
        [warning_at, self.limit_at(), self.notice_ends()].into_iter().flatten().min()
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Due> {
        let has_come = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        if has_come(self.limit_at()) {
            self.time_limit.map(Due::TimeLimit)
        } else if has_come(self.notice_ends()) {
            Some(Due::EndOfNotice)
        } else {
            let is_due = has_come(self.warning_at()) && !std::mem::replace(&mut self.was_warned_of_limit, true);
            is_due.then_some(Due::Warning)
        }
    }

    fn lead(&self) -> Duration {
        Duration::from_millis(self.warning.map_or(0, |warning| warning.before_ms))
    }

    fn notice_ends(&self) -> Option<Instant> {
        Some(self.notice_given? + if self.owes_warning { self.lead().min(UNHEARD_NOTICE) } else { self.lead() })
    }

    fn limit_at(&self) -> Option<Instant> {
        self.began.checked_add(self.time_limit?)
    }

    fn warning_at(&self) -> Option<Instant> {
        self.warning.and_then(|_| self.began.checked_add(self.time_limit?.saturating_sub(self.lead())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_raised_limit_is_warned_of_again_and_a_notice_is_given_once() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let warning = Some(Warning { signal: 10, before_ms: 10_000 });
        let mut table =
            Timetable::new(&ExecSpec { time_limit_ms: Some(60_000), warning, ..ExecSpec::default() }, start);
        assert_eq!(table.next(), Some(start + seconds(50)));
        assert_eq!([50, 51].map(|at| table.take_due(start + seconds(at))), [Some(Due::Warning), None]);
        table.set_time_limit(seconds(100), start + seconds(55));
        assert_eq!((table.next(), table.imminent_limit()), (Some(start + seconds(90)), None));
        table.give_notice(start + seconds(60));
        assert_eq!(table.next(), Some(start + seconds(63)), "nothing has handled the warning");
        table.owes_warning = false;
        table.give_notice(start + seconds(65));
        assert_eq!(table.next(), Some(start + seconds(70)));
        assert_eq!(table.take_due(start + seconds(70)), Some(Due::EndOfNotice));
    }
}
