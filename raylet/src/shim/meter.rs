//! What one command and its descendants use.
//!
//! CPU time is exact, since every one of them is waited for below the shim. Memory is sampled, and the kernel adds the
//! peak of each single process. Files that are mapped do not count, since the kernel can drop their pages.

use std::time::{Duration, Instant};

use muster_common::process;
use muster_proto::v1::ResourceUse;
use rustix::process::Pid;

use super::protocol::Exit;
use crate::cgroups::Limits;
use crate::detect::CgroupDir;

pub struct Meter {
    started_at: Instant,
    /// Its CPU time is that of the processes that have been waited for.
    used: ResourceUse,
    cgroup: Option<CgroupDir>,
    limits: Limits,
    /// The kernel's figure for any one process, which includes mapped files.
    largest_resident: u64,
    /// The most that any one process was seen to have resident from files.
    most_mapped: u64,
    oom_kills_before: Option<u64>,
    next_walk_at: Instant,
}

pub enum Reaped {
    Child(Pid, std::process::ExitStatus),
    NoneHasEnded,
    NoneIsLeft,
}

impl Meter {
    pub fn start(cgroup: Option<CgroupDir>, limits: Limits) -> Self {
        let oom_kills_before = cgroup.as_ref().and_then(CgroupDir::oom_kills);
        let now = Instant::now();
        Self {
            started_at: now,
            next_walk_at: now,
            used: ResourceUse::default(),
            cgroup,
            limits,
            largest_resident: 0,
            most_mapped: 0,
            oom_kills_before,
        }
    }

    /// Takes one child that has ended, and counts what it used.
    #[allow(unsafe_code, reason = "no safe interface gives one child's use of resources")]
    pub fn reap(&mut self) -> Reaped {
        let mut status = 0;
        // SAFETY: all zeros is a valid `rusage`, and both pointers are to live values of the right types.
        let (pid, usage) = unsafe {
            let mut usage = std::mem::zeroed::<libc::rusage>();
            (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
        };
        let Some(pid) = Pid::from_raw(pid.max(0)) else {
            return if pid == 0 { Reaped::NoneHasEnded } else { Reaped::NoneIsLeft };
        };
        for time in [usage.ru_utime, usage.ru_stime] {
            self.used.cpu_us += time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        }
        self.largest_resident = self.largest_resident.max(usage.ru_maxrss as u64 * 1024);
        Reaped::Child(pid, std::os::unix::process::ExitStatusExt::from_raw(status))
    }

    pub fn sample(&mut self) -> ResourceUse {
        let pids = process::descendants(|_| true);
        let living = Vec::from_iter(pids.iter().copied().flat_map(process::Usage::of));
        let mapped = Vec::from_iter(pids.iter().copied().map(process::mapped_file_bytes));
        self.most_mapped = mapped.iter().copied().fold(self.most_mapped, u64::max);
        let resident = living.iter().map(|usage| usage.resident_bytes).sum::<u64>().saturating_sub(mapped.iter().sum());
        let held = match self.cgroup.as_ref().and_then(CgroupDir::memory_held) {
            Some(held) => held.saturating_sub(self.limits.left_behind),
            None => self.apportion(&pids, resident),
        };
        self.used.peak_memory = self.used.peak_memory.max(held);
        let of_the_living: Duration = living.iter().map(|usage| usage.cpu + usage.children_cpu).sum();
        ResourceUse { cpu_us: self.used.cpu_us + of_the_living.as_micros() as u64, ..self.used() }
    }

    fn used(&self) -> ResourceUse {
        let of_one_process = self.largest_resident.saturating_sub(self.most_mapped);
        ResourceUse { peak_memory: self.used.peak_memory.max(of_one_process), ..self.used }
    }

    /// Counts a page that processes share only once. That is slow for large ones, so it may be put off, and then is 0.
    fn apportion(&mut self, pids: &[u32], resident: u64) -> u64 {
        const REST_FOR_EACH_WALK: u32 = 50;
        if pids.len() == 1 {
            return resident;
        }
        let began = Instant::now();
        if resident <= self.used.peak_memory || began < self.next_walk_at {
            return 0;
        }
        let shares = pids.iter().map(|pid| process::proportional_bytes(*pid)).sum();
        self.next_walk_at = began + began.elapsed() * REST_FOR_EACH_WALK;
        shares
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().and_then(CgroupDir::oom_kills) > self.oom_kills_before
    }

    /// A command that has lost a process to the kernel has failed, whatever the others made of that.
    pub fn complete(self, exit: Exit) -> Exit {
        let exit = Exit { run_time_us: self.started_at.elapsed().as_micros() as u64, used: self.used(), ..exit };
        if self.has_run_out_of_memory() { exit.out_of_memory(self.limits.memory) } else { exit }
    }
}
