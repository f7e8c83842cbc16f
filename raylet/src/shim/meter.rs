//! What one command and its descendants use.
//!
//! CPU time is exact, since every one of them is waited for below the shim. Memory is sampled, and the kernel adds the
//! peak of each single process.

use std::time::{Duration, Instant};

use muster_common::process;
use muster_proto::v1::ResourceUse;
use rustix::process::Pid;

use super::protocol::Exit;
use crate::detect::CgroupDir;

pub struct Meter {
    started_at: Instant,
    /// Its CPU time is that of the processes that have been waited for.
    used: ResourceUse,
    cgroup: Option<CgroupDir>,
    memory_limit: Option<u64>,
    oom_kills_before: Option<u64>,
    next_walk_at: Instant,
}

pub enum Reaped {
    Child(Pid, std::process::ExitStatus),
    NoneHasEnded,
    NoneIsLeft,
}

impl Meter {
    pub fn start(cgroup: Option<CgroupDir>, memory_limit: Option<u64>) -> Self {
        let oom_kills_before = cgroup.as_ref().and_then(CgroupDir::oom_kills);
        let now = Instant::now();
        Self {
            started_at: now,
            next_walk_at: now,
            used: ResourceUse::default(),
            cgroup,
            memory_limit,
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
        self.used.peak_memory = self.used.peak_memory.max(usage.ru_maxrss as u64 * 1024);
        Reaped::Child(pid, std::os::unix::process::ExitStatusExt::from_raw(status))
    }

    pub fn sample(&mut self) -> ResourceUse {
        let pids = process::descendants(|_| true);
        let living = Vec::from_iter(pids.iter().copied().flat_map(process::Usage::of));
        let resident = living.iter().map(|usage| usage.resident_bytes).sum();
        let held =
            self.cgroup.as_ref().and_then(CgroupDir::memory_held).unwrap_or_else(|| self.apportion(&pids, resident));
        self.used.peak_memory = self.used.peak_memory.max(held);
        let of_the_living: Duration = living.iter().map(|usage| usage.cpu + usage.children_cpu).sum();
        ResourceUse { cpu_us: self.used.cpu_us + of_the_living.as_micros() as u64, ..self.used }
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
        let exit = Exit { run_time_us: self.started_at.elapsed().as_micros() as u64, used: self.used, ..exit };
        if self.has_run_out_of_memory() { exit.out_of_memory(self.memory_limit) } else { exit }
    }
}
