//! A command and all of its descendants, until the last is gone.

use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use muster_common::{process, text};
use rustix::io::Errno;
use rustix::process::{self as sys, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

use super::protocol::{Connection, ExecSpec, Exit, News, Order, Pipes};

const TIME_LIMIT_CODE: i32 = 124;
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
    /// All have had SIGTERM.
    Stopping {
        kill_at: Instant,
    },
}

pub struct ProcessTree {
    command: Pid,
    pipes: Pipes,
    grace: Duration,
    time_limit: Option<Duration>,
    phase: Phase,
    /// When to act, if nothing happens before.
    alarm: Option<Instant>,
    exit: Option<Exit>,
    has_reported_stuck: bool,
}

impl ProcessTree {
    pub fn new(command: Pid, spec: &ExecSpec, pipes: Pipes) -> Self {
        Self {
            command,
            pipes,
            grace: spec.grace,
            time_limit: spec.time_limit,
            phase: Phase::Running,
            alarm: spec.time_limit.and_then(|limit| Instant::now().checked_add(limit)),
            exit: None,
            has_reported_stuck: false,
        }
    }

    pub async fn supervise(mut self, raylet: &mut Connection, signals: &mut Signals) -> Exit {
        let mut raylet_lives = true;
        while self.reap() {
            if matches!(self.phase, Phase::Running) && self.exit.is_some() {
                self.begin_draining(Instant::now() + LONGEST_SETTLING);
            }
            tokio::select! {
                _ = signals.child_ended.recv() => {}
                _ = signals.terminated.recv() => self.terminate(),
                order = raylet.receive::<Order>(), if raylet_lives => {
                    self.terminate();
                    if order.is_none() {
                        // Its resources may be granted again as soon as a new raylet starts, so there is no grace.
                        raylet_lives = false;
                        self.alarm = Some(Instant::now());
                    }
                }
                () = sleep_until(self.alarm.unwrap_or_else(Instant::now)), if self.alarm.is_some() => {
                    if let Some(trouble) = self.on_alarm() {
                        let _ = raylet.send(&News::Stuck(trouble)).await;
                    }
                }
            }
        }
        self.exit.expect("the command was among the children")
    }

    /// Returns why the processes cannot be stopped, the first time that this is plain.
    fn on_alarm(&mut self) -> Option<String> {
        match self.phase {
            Phase::Running => {
                let message =
                    format!("it reached its time limit of {}", text::span(self.time_limit.unwrap_or_default()));
                self.exit = Some(Exit { code: TIME_LIMIT_CODE, message });
                self.terminate();
            }
            Phase::Settling { until } => self.begin_draining(until),
            Phase::Draining { .. } => self.check_draining(),
            Phase::Stopping { kill_at } => return self.kill(kill_at),
        }
        None
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match sys::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => _ = self.exit.get_or_insert_with(|| describe(status)),
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return false,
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

    fn terminate(&mut self) {
        if !matches!(self.phase, Phase::Stopping { .. }) {
            let kill_at = Instant::now() + self.grace;
            (self.phase, self.alarm) = (Phase::Stopping { kill_at }, Some(kill_at));
            signal(&process::descendants(|_| true), &[Signal::TERM, Signal::CONT]);
        }
    }

    /// It is repeated, for any that were forked while the list was being made.
    fn kill(&mut self, first_at: Instant) -> Option<String> {
        let left = process::descendants(|_| true);
        let refuser = signal(&left, &[Signal::KILL]);
        let pause = if self.has_reported_stuck { 20 * LOOK_AGAIN } else { LOOK_AGAIN };
        self.alarm = Some(Instant::now() + pause);
        let (pid, cause) = match (refuser, left.first()) {
            _ if self.has_reported_stuck => return None,
            (Some(pid), _) => (pid, "it runs as another user"),
            (None, Some(pid)) if first_at.elapsed() >= STUCK_AFTER => {
                (*pid, "it outlasts SIGKILL, and may be waiting for a device")
            }
            _ => return None,
        };
        self.has_reported_stuck = true;
        let why =
            self.exit.as_ref().filter(|exit| !exit.message.is_empty()).map(|exit| format!("{}, but ", exit.message));
        Some(format!("{}process {pid} on {} cannot be stopped: {cause}", why.unwrap_or_default(), process::host_name()))
    }
}

fn describe(status: WaitStatus) -> Exit {
    match status.terminating_signal() {
        Some(signal) => Exit { code: 128 + signal, message: format!("it was ended by signal {signal}") },
        None => Exit { code: status.exit_status().unwrap_or(1), message: String::new() },
    }
}

fn reads_from_a_pipe(pid: u32) -> bool {
    std::fs::metadata(format!("/proc/{pid}/fd/0")).is_ok_and(|stdin| stdin.file_type().is_fifo())
}

/// Returns a process that this one may not signal, if there is one. Others may have ended since they were listed.
fn signal(pids: &[u32], signals: &[Signal]) -> Option<u32> {
    let mut refuser = None;
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
        for signal in signals {
            if sys::kill_process(pid, *signal) == Err(Errno::PERM) {
                refuser = Some(pid.as_raw_pid() as u32);
            }
        }
    }
    refuser
}
