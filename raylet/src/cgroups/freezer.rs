//! Pausing and killing all that is in a command's cgroup. No signal undoes a freeze, and no fork outruns one.

use cgroups_rs::Controller;
use cgroups_rs::freezer::FreezerController;
use rustix::process::{Pid, Signal, kill_process};

use super::ITSELF;

pub struct Freezer {
    pub(super) own: FreezerController,
    /// Where the shim waits while its command is frozen or killed.
    pub(super) outside: FreezerController,
}

impl Freezer {
    /// Takes the shim out, with all of its threads.
    pub fn step_out(&self) -> anyhow::Result<()> {
        Ok(self.outside.add_task_by_tgid(&ITSELF)?)
    }

    /// Takes the shim back in, for its next command.
    pub fn step_in(&self) -> anyhow::Result<()> {
        self.own.thaw()?;
        Ok(self.own.add_task_by_tgid(&ITSELF)?)
    }

    /// The caller must be outside.
    pub fn freeze(&self) -> anyhow::Result<()> {
        Ok(self.own.freeze()?)
    }

    pub fn thaw(&self) {
        let _ = self.own.thaw();
    }

    /// The caller must be outside. It does not wait for the processes to go.
    pub fn kill(&self) {
        // Only v2 has this file, since Linux 5.14.
        if std::fs::write(self.own.path().join("cgroup.kill"), "1").is_err() {
            let _ = self.freeze();
            for pid in self.processes().filter_map(|pid| Pid::from_raw(pid as i32)) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        // In v1 a frozen process does not die before it is thawed.
        self.thaw();
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.own.procs().into_iter().map(|process| process.pid as u32)
    }
}
