//! Which of a command's processes get a signal.

use std::collections::HashSet;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use muster_common::process;
use rustix::process::Signal;

use super::processes::signal;

/// A shell runs its trap only once its foreground command has ended, so that command cannot be spared.
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "busybox"];

/// To the processes that handle it, since it would kill the others. Returns whether there was one.
pub fn warn(warning: Signal) -> bool {
    let mut handlers = process::descendants(|_| true);
    handlers.retain(|pid| process::handles(*pid, warning.as_raw()));
    signal(&handlers, &[warning]);
    !handlers.is_empty()
}

/// For a signal that the user has asked for.
pub fn send(wanted: Signal) {
    let is_job_control = [Signal::CONT, Signal::TSTP].contains(&wanted);
    if is_job_control || !warn(wanted) {
        signal(&process::descendants(|_| true), &[wanted]);
    }
}

/// SIGTERM, in two steps. A program that handles it may be saving its work, and meanwhile keeps the filters that take its
/// output, and the copies of itself that it has started, such as data loaders.
#[derive(Default)]
pub struct Termination {
    saving: Vec<u32>,
    spared: Vec<u32>,
}

impl Termination {
    pub fn begin() -> Self {
        let all = process::descendants(|_| true);
        let (mut saving, mut copies) = (Vec::new(), HashSet::new());
        for pid in all.iter().copied().filter(|pid| process::handles(*pid, libc::SIGTERM)) {
            if copies.contains(&pid) {
                continue;
            }
            saving.push(pid);
            if let Some(program) = program_of(pid).filter(|path| !SHELLS.iter().any(|shell| path.ends_with(shell))) {
                copies.extend(process::descendants_of(pid, |child| program_of(child).as_ref() == Some(&program)));
            }
        }
        let is_filter = |pid: &u32| !saving.is_empty() && !saving.contains(pid) && reads_from_a_pipe(*pid);
        let others = Vec::from_iter(all.iter().copied().filter(|pid| !copies.contains(pid) && !is_filter(pid)));
        signal(&others, &[Signal::TERM]);
        signal(&all, &[Signal::CONT]);
        Self { saving, spared: copies.into_iter().collect() }
    }

    /// Comes whenever a process may have ended. Filters need no signal, since they see the end of their input.
    pub fn advance(&mut self) {
        if self.spared.is_empty() {
            return;
        }
        let living = HashSet::<u32>::from_iter(process::descendants(|_| true));
        if !self.saving.iter().any(|pid| living.contains(pid)) {
            signal(&Vec::from_iter(self.spared.drain(..).filter(|pid| living.contains(pid))), &[Signal::TERM]);
        }
    }
}

pub fn reads_from_a_pipe(pid: u32) -> bool {
    std::fs::metadata(format!("/proc/{pid}/fd/0")).is_ok_and(|stdin| stdin.file_type().is_fifo())
}

fn program_of(pid: u32) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/exe")).ok()
}
