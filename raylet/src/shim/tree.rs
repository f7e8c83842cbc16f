//! A command and all of its descendants, until the last is gone.

use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use futures_util::FutureExt;
use muster_common::{process, text};
use muster_proto::v1::Cause;
use rustix::process::{Pid, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

use super::meter::{Meter, Reaped};
use super::permit::Permit;
use super::processes::{Processes, signal};
use super::protocol::{ExecSpec, Exit, News, Order, Pipes};
use super::signalling::{self, Termination, reads_from_a_pipe};
use super::timetable::{Due, Timetable};
use super::uplink::{Event, Uplink};

const TIME_LIMIT_CODE: i32 = 124;
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const LOOK_AGAIN: Duration = Duration::from_millis(50);
const LONGEST_SETTLING: Duration = Duration::from_millis(500);
/// SIGKILL has failed if a process is still there after this long, as one that waits for a dead file server is.
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// The most that filters may go on working after their command has ended.
const LONGEST_DRAIN: Duration = Duration::from_secs(60);

pub struct Signals {
    child_ended: unix::Signal,
    pub terminated: unix::Signal,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self { child_ended: unix::signal(SignalKind::child())?, terminated: unix::signal(SignalKind::terminate())? })
    }
}

enum Phase {
    Running,
    /// The command has ended, and what it left is busy. A filter that was just forked has yet to take its input.
    Settling {
        until: Instant,
    },
    /// What reads from a pipe, as `tee` does, may still have its last lines to pass on.
    Draining {
        idle_since: Instant,
        give_up_at: Instant,
        bytes_moved: u64,
    },
    Stopping {
        termination: Termination,
        kill_at: Instant,
    },
}

pub struct ProcessTree<'a> {
    command: Pid,
    processes: &'a mut Processes,
    pipes: Pipes,
    grace: Duration,
    timetable: Timetable,
    was_told_to_stop: bool,
    /// The stop is its raylet's own.
    is_evicted: bool,
    phase: Phase,
    /// When to act, if nothing happens before.
    alarm: Option<Instant>,
    exit: Option<Exit>,
    has_reported_stuck: bool,
    permit: Permit,
    /// The alarm waits meanwhile, so a pause uses up none of the time limit.
    paused_at: Option<Instant>,
    meter: Meter,
}

impl<'a> ProcessTree<'a> {
    pub fn new(
        command: Pid,
        spec: &ExecSpec,
        pipes: Pipes,
        permit: Permit,
        meter: Meter,
        processes: &'a mut Processes,
    ) -> Self {
        let timetable = Timetable::new(spec, Instant::now());
        Self {
            command,
            processes,
            pipes,
            grace: Duration::from_millis(spec.grace_ms),
            alarm: timetable.next(),
            timetable,
            was_told_to_stop: false,
            is_evicted: false,
            phase: Phase::Running,
            exit: None,
            has_reported_stuck: false,
            permit,
            paused_at: None,
            meter,
        }
    }

    /// `deserted` resolves if the client that feeds the command's input has gone.
    pub async fn supervise(mut self, uplink: &mut Uplink, signals: &mut Signals, deserted: impl Future) -> Exit {
        let mut deserted = pin!(deserted.fuse());
        let mut sample_at = Instant::now() + SAMPLE_PERIOD / 4;
        while self.reap() {
            if matches!(self.phase, Phase::Running) && self.exit.is_some() && self.paused_at.is_none() {
                self.begin_draining(Instant::now() + LONGEST_SETTLING);
            }
            let permit_ends = Instant::now() + self.permit.time_left().min(SAMPLE_PERIOD);
            let look_at = if self.permit.has_lapsed() { sample_at } else { sample_at.min(permit_ends) };
            self.follow_permit();
            self.follow_up_on_signals();
            tokio::select! {
                _ = signals.child_ended.recv() => {}
                _ = signals.terminated.recv() => self.terminate(),
                _ = &mut deserted => {
                    self.exit.get_or_insert(Exit::killed("the client that fed its input went away"));
                    self.terminate();
                }
                event = uplink.next() => match event {
                    Event::Order(order) => self.obey(order),
                    Event::Abandoned => self.obey(Order::Stop(())),
                    // Whoever killed a raylet that was ending its work does not want to wait.
                    Event::RayletGone if self.is_evicted => {
                        uplink.abandon();
                        self.alarm = Some(Instant::now());
                    }
                    Event::RayletGone => {}
                },
                () = sleep_until(self.alarm.unwrap_or(look_at)), if self.alarm.is_some() && self.paused_at.is_none() => {
                    if let Some(trouble) = self.on_alarm() {
                        uplink.tell(News::Stuck(trouble));
                    }
                }
                () = sleep_until(look_at) => {
                    sample_at = Instant::now() + SAMPLE_PERIOD;
                    uplink.tell(News::Using(self.meter.sample()));
                    if self.meter.has_run_out_of_memory() {
                        self.terminate();
                    }
                }
            }
        }
        let mut exit = self.exit.expect("the command was among the children");
        if let Some(limit) =
            self.timetable.imminent_limit().filter(|_| exit.code != 0 && exit.cause() == Cause::Unspecified)
        {
            exit.message = format!("it ended after the warning of its time limit of {}", text::span(limit));
            exit.set_cause(Cause::TimeLimit);
        }
        self.meter.complete(Exit { was_stopped: self.was_told_to_stop, ..exit })
    }

    fn obey(&mut self, order: Order) {
        self.was_told_to_stop |= order.is_a_stop();
        self.is_evicted |= order == Order::Evict(());
        match order {
            Order::Renew(at) => self.permit.renew(at),
            Order::WarnAndStop(()) if self.is_running() => self.timetable.give_notice(Instant::now()),
            Order::WarnAndStop(()) | Order::Stop(()) | Order::Evict(()) => self.terminate(),
            Order::Warn(()) => self.timetable.owes_warning = true,
            Order::SetTimeLimit(ms) => self.timetable.set_time_limit(Duration::from_millis(ms), Instant::now()),
            Order::Signal(number) if self.paused_at.is_none() => {
                Signal::from_named_raw(number as i32).into_iter().for_each(signalling::send);
            }
            Order::Signal(_) | Order::Run(_) | Order::Release(()) => {}
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running) && self.paused_at.is_none()
    }

    fn follow_up_on_signals(&mut self) {
        if let Phase::Stopping { termination, .. } = &mut self.phase {
            termination.advance();
        } else if self.is_running() {
            self.timetable.owes_warning =
                self.timetable.owes_warning && self.timetable.signal().is_some_and(|it| !signalling::warn(it));
            self.alarm = self.timetable.next();
        }
    }

    fn follow_permit(&mut self) {
        match (self.permit.has_lapsed(), self.paused_at) {
            (true, _) if matches!(self.phase, Phase::Stopping { .. }) => {
                if !self.has_reported_stuck {
                    self.alarm = self.alarm.min(Some(Instant::now() + LOOK_AGAIN));
                }
            }
            (true, None) => {
                self.paused_at = Some(Instant::now());
                self.processes.pause();
            }
            (false, Some(paused_at)) => {
                self.paused_at = None;
                self.alarm = self.alarm.and_then(|alarm| alarm.checked_add(paused_at.elapsed()));
                self.timetable.on_paused_for(paused_at.elapsed());
                self.processes.resume();
            }
            (true, Some(_)) | (false, None) => {}
        }
    }

    /// Returns why the processes cannot be stopped, the first time that this is plain.
    fn on_alarm(&mut self) -> Option<String> {
        match self.phase {
            Phase::Running => match self.timetable.take_due(Instant::now()) {
                Some(Due::Warning) => self.timetable.owes_warning = true,
                Some(Due::TimeLimit(limit)) => {
                    let message = format!("it reached its time limit of {}", text::span(limit));
                    self.exit = Some(Exit { cause: Cause::TimeLimit.into(), ..Exit::new(TIME_LIMIT_CODE, message) });
                    self.terminate();
                }
                Some(Due::EndOfNotice) => self.terminate(),
                None => {}
            },
            Phase::Settling { until } => self.begin_draining(until),
            Phase::Draining { .. } => self.check_draining(),
            Phase::Stopping { kill_at, .. } => return self.kill(kill_at),
        }
        None
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match self.meter.reap() {
                Reaped::Child(pid, status) if pid == self.command => {
                    _ = self.exit.get_or_insert_with(|| describe(status))
                }
                Reaped::Child(..) => {}
                Reaped::NoneHasEnded => return true,
                Reaped::NoneIsLeft => return false,
            }
        }
    }

    /// What the command left in the background ends with it, and its filters then see the end of their input.
    fn begin_draining(&mut self, settled_by: Instant) {
        let now = Instant::now();
        let mut has_filters = false;
        let background = process::descendants(|pid| {
            let is_filter = reads_from_a_pipe(pid);
            has_filters |= is_filter;
            !is_filter
        });
        if now < settled_by && background.iter().any(|pid| process::is_busy(*pid)) {
            self.phase = Phase::Settling { until: settled_by };
            self.alarm = Some(now + LOOK_AGAIN / 10);
        } else if has_filters {
            signal(&background, &[Signal::TERM, Signal::CONT]);
            self.phase = Phase::Draining { idle_since: now, give_up_at: now + LONGEST_DRAIN, bytes_moved: 0 };
            self.alarm = Some(now + LOOK_AGAIN);
        } else {
            self.terminate();
        }
    }

    /// Filters are waited for while they work, and while a slow reader of the output holds them up.
    fn check_draining(&mut self) {
        let Phase::Draining { idle_since, give_up_at, bytes_moved } = &mut self.phase else { return };
        let now = Instant::now();
        let moved = process::descendants(|_| true).into_iter().map(process::bytes_moved).sum();
        let is_held_up = self.pipes.iter().any(|pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|unread| unread > 0));
        if is_held_up {
            *give_up_at += LOOK_AGAIN;
        }
        if is_held_up || moved != *bytes_moved {
            (*idle_since, *bytes_moved) = (now, moved);
        }
        self.alarm = Some(now + LOOK_AGAIN);
        if now >= *give_up_at || now - *idle_since >= self.grace.max(Duration::from_secs(1)) {
            let [_, stderr] = &self.pipes;
            let _ = rustix::io::write(
                stderr,
                b"muster: a process that was left reading from a pipe did not end, and was stopped\n",
            );
            self.terminate();
        }
    }

    /// What is paused gets no grace, since its retry may be running.
    fn terminate(&mut self) {
        if matches!(self.phase, Phase::Stopping { .. }) {
            return;
        }
        let is_paused = self.paused_at.take().is_some();
        let kill_at = Instant::now() + if is_paused { Duration::ZERO } else { self.grace };
        let termination = match self.phase {
            _ if is_paused => Termination::default(),
            Phase::Running => Termination::begin(),
            _ => {
                signal(&process::descendants(|_| true), &[Signal::TERM, Signal::CONT]);
                Termination::default()
            }
        };
        (self.phase, self.alarm) = (Phase::Stopping { termination, kill_at }, Some(kill_at));
    }

    /// It is repeated, for any that were forked while the list was being made.
    fn kill(&mut self, first_at: Instant) -> Option<String> {
        let refuser = self.processes.kill();
        let pause = if self.has_reported_stuck { 20 * LOOK_AGAIN } else { LOOK_AGAIN };
        self.alarm = Some(Instant::now() + pause);
        let (pid, cause) = match refuser {
            _ if self.has_reported_stuck => return None,
            // The cgroup kills what a signal may not, but that takes a moment.
            Some(pid) if first_at.elapsed() >= LOOK_AGAIN => (pid, "it runs as another user"),
            None if first_at.elapsed() >= STUCK_AFTER => {
                (*process::descendants(|_| true).first()?, "it outlasts SIGKILL, and may be waiting for a device")
            }
            _ => return None,
        };
        self.has_reported_stuck = true;
        let why =
            self.exit.as_ref().filter(|exit| !exit.message.is_empty()).map(|exit| format!("{}, but ", exit.message));
        Some(format!("{}process {pid} on {} cannot be stopped: {cause}", why.unwrap_or_default(), process::host_name()))
    }
}

fn describe(status: ExitStatus) -> Exit {
    match status.signal() {
        Some(signal) => Exit::new(128 + signal, format!("it was ended by signal {signal}")),
        None => Exit::new(status.code().unwrap_or(1), ""),
    }
}
