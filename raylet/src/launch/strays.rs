//! Killing what a shim has left behind. Only a process that is provably a command's is touched: the raylet may have
//! other children, such as a tunnel that was started before it.

use std::collections::HashSet;
use std::time::Duration;

use muster_common::process;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::cgroups::Cgroup;
use crate::shim::protocol::NAME_VARIABLE;

/// The children of this process that are shims. `muster up` shares it among several raylets.
pub static SHIMS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// Kills what is in the `cgroups`, and what bears the name of a shim that `is_stray`. It blocks until they are gone.
pub fn kill_by_name(is_stray: impl Fn(&str) -> bool, cgroups: &[Cgroup]) {
    for _ in 0..100 {
        let marked = process::all().filter(|pid| shim_of(*pid).is_some_and(|name| is_stray(&name)));
        let killed = kill(marked.chain(cgroups.iter().flat_map(Cgroup::processes)));
        cgroups.iter().filter_map(Cgroup::freezer).for_each(|freezer| freezer.kill());
        if killed.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The processes of a shim that was killed become this process's children, a generation at a time. They are known by
/// the shim's cgroup, session or name, or by their descent from one that is. It blocks until they are gone.
pub fn kill_orphans(shim: u32, name: &str, cgroup: Option<&Cgroup>) {
    let mut known = HashSet::<u32>::from_iter(cgroup.into_iter().flat_map(Cgroup::processes));
    loop {
        let mut orphans = other_children();
        orphans.retain(|pid| {
            known.contains(pid) || process::session_of(*pid) == Some(shim) || shim_of(*pid).is_some_and(|it| it == name)
        });
        known.extend(orphans.iter().flat_map(|pid| process::descendants_of(*pid, |_| true)));
        let killed = kill(orphans);
        if let Some(freezer) = cgroup.and_then(Cgroup::freezer) {
            freezer.kill();
        }
        if killed.is_empty() {
            return reap_ended_orphans();
        }
        for pid in killed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

/// One that has ended bears no name. What is in this process's own session is waited for by whatever started it.
fn reap_ended_orphans() {
    let own_session = process::session_of(std::process::id());
    let orphans = other_children().into_iter().filter(|pid| process::session_of(*pid) != own_session);
    for pid in orphans.filter_map(|pid| Pid::from_raw(pid as i32)) {
        let _ = waitpid(Some(pid), WaitOptions::NOHANG);
    }
}

fn other_children() -> Vec<u32> {
    let shims = SHIMS.lock();
    process::children_of(std::process::id()).into_iter().filter(|pid| !shims.contains(pid)).collect()
}

/// Returns those that took the signal.
fn kill(pids: impl IntoIterator<Item = u32>) -> Vec<Pid> {
    let pids = pids.into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
    pids.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).collect()
}

/// The name of the shim that a process is, or was started below.
fn shim_of(pid: u32) -> Option<String> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut variables = environment.split(|byte| *byte == 0).filter_map(|entry| str::from_utf8(entry).ok());
    variables.find_map(|entry| Some(entry.strip_prefix(NAME_VARIABLE)?.strip_prefix('=')?.to_owned()))
}
