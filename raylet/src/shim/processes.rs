//! Pausing and killing all of a command's processes.
//!
//! The command's cgroup does that, after the shim has stepped out of it. Signals reach whatever descendant is not in the
//! cgroup: all of them if there is none, or one that has moved itself out.

use std::collections::HashSet;

use muster_common::process;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::cgroups::Freezer;

pub struct Processes {
    freezer: Option<Freezer>,
    has_stepped_out: bool,
    /// By SIGSTOP, each before its children.
    stopped: Vec<u32>,
}

impl Processes {
    pub fn new(freezer: Option<Freezer>) -> Self {
        Self { freezer, has_stepped_out: false, stopped: Vec::new() }
    }

    /// Comes before each command, which is born in the shim's cgroup.
    pub fn prepare(&mut self) -> anyhow::Result<()> {
        if self.has_stepped_out
            && let Some(freezer) = &self.freezer
        {
            freezer.step_in()?;
            self.has_stepped_out = false;
        }
        self.stopped.clear();
        Ok(())
    }

    pub fn pause(&mut self) {
        let frozen: HashSet<u32> = match self.freezer_from_outside() {
            Some(freezer) if freezer.freeze().is_ok() => freezer.processes().collect(),
            _ => HashSet::new(),
        };
        // It is repeated, for any that were forked while the list was being made.
        for _ in 0..100 {
            let mut others = process::descendants(|_| true);
            others.retain(|pid| !frozen.contains(pid));
            if others == self.stopped {
                return;
            }
            signal(&others, &[Signal::STOP]);
            self.stopped = others;
        }
    }

    pub fn resume(&mut self) {
        // Children first, so that no shell sees one of its own stopped.
        signal(&Vec::from_iter(self.stopped.drain(..).rev()), &[Signal::CONT]);
        self.freezer.iter().for_each(Freezer::thaw);
    }

    /// Returns a process that the shim may not signal, if there is one.
    pub fn kill(&mut self) -> Option<u32> {
        if let Some(freezer) = self.freezer_from_outside() {
            freezer.kill();
        }
        signal(&process::descendants(|_| true), &[Signal::KILL])
    }

    fn freezer_from_outside(&mut self) -> Option<&Freezer> {
        let freezer = self.freezer.as_ref()?;
        self.has_stepped_out = self.has_stepped_out || freezer.step_out().is_ok();
        self.has_stepped_out.then_some(freezer)
    }
}

/// Returns a process that this one may not signal, if there is one. Others may have ended since they were listed.
pub fn signal(pids: &[u32], signals: &[Signal]) -> Option<u32> {
    let mut refuser = None;
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
        for signal in signals {
            if kill_process(pid, *signal) == Err(Errno::PERM) {
                refuser = Some(pid.as_raw_pid() as u32);
            }
        }
    }
    refuser
}
