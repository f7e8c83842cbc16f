//! This process and others, as Linux sees them.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// The fields of `/proc/PID/stat`, numbered as in proc(5).
struct Stat(Vec<u64>);

impl Stat {
    fn of(pid: u32) -> io::Result<Self> {
        let line = std::fs::read(format!("/proc/{pid}/stat"))?;
        // The second field is the program's name in brackets, and may hold anything.
        let after_name = String::from_utf8_lossy(line.rsplit(|byte| *byte == b')').next().unwrap_or_default());
        Ok(Self(after_name.split_whitespace().map(|field| field.parse().unwrap_or_default()).collect()))
    }

    fn field(&self, number: usize) -> u64 {
        self.0.get(number - 3).copied().unwrap_or_default()
    }
}

pub fn all() -> impl Iterator<Item = u32> {
    pids_in("/proc".into())
}

fn pids_in(folder: String) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn children_of(parent: u32) -> Vec<u32> {
    // Some kernels are built without the lists, and there every process must be asked for its parent.
    if !Path::new("/proc/thread-self/children").exists() {
        return all().filter(|pid| Stat::of(*pid).is_ok_and(|stat| stat.field(4) == u64::from(parent))).collect();
    }
    let lists = pids_in(format!("/proc/{parent}/task"))
        .map(|thread| std::fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).unwrap_or_default());
    String::from_iter(lists).split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Of this process, each before its own. One that is not `wanted` is left out with all of its own.
pub fn descendants(wanted: impl FnMut(u32) -> bool) -> Vec<u32> {
    descendants_of(std::process::id(), wanted)
}

pub fn descendants_of(ancestor: u32, mut wanted: impl FnMut(u32) -> bool) -> Vec<u32> {
    let mut found = Vec::new();
    let mut unvisited = children_of(ancestor);
    while let Some(pid) = unvisited.pop() {
        if wanted(pid) {
            found.push(pid);
            unvisited.extend(children_of(pid));
        }
    }
    found
}

/// `None` if the process is gone.
pub fn session_of(pid: u32) -> Option<u32> {
    Some(Stat::of(pid).ok()?.field(6) as u32)
}

/// Whether the process has a handler for a signal from 1 to 31.
pub fn handles(pid: u32, signal: i32) -> bool {
    const CAUGHT_SIGNALS: usize = 34;
    Stat::of(pid).is_ok_and(|stat| stat.field(CAUGHT_SIGNALS) >> (signal - 1) & 1 == 1)
}

/// Whether a process is running, or waits only for a CPU or the disk.
pub fn is_busy(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().any(|line| line.starts_with("State:\tR") || line.starts_with("State:\tD"))
}

/// A process's resident memory apart from mapped files, with each shared page divided among those that share it. 0 if
/// that cannot be known.
pub fn proportional_bytes(pid: u32) -> u64 {
    let sums = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    bytes_in(&sums, "Pss:").saturating_sub(bytes_in(&sums, "Pss_File:"))
}

/// The part of a process's resident memory that is mapped files, its program among them. 0 if that cannot be known.
pub fn mapped_file_bytes(pid: u32) -> u64 {
    bytes_in(&std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default(), "RssFile:")
}

fn bytes_in(figures: &str, name: &str) -> u64 {
    let kib = figures.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    kib.unwrap_or_default() * 1024
}

/// How much a process has read and written, or 0 if that cannot be known.
pub fn bytes_moved(pid: u32) -> u64 {
    let counters = std::fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    counters.lines().take(2).filter_map(|line| line.split_once(' ')?.1.parse::<u64>().ok()).sum()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu: Duration,
    /// Of the children that it has waited for.
    pub children_cpu: Duration,
    pub resident_bytes: u64,
}

impl Usage {
    pub fn of(pid: u32) -> io::Result<Self> {
        let stat = Stat::of(pid)?;
        let time = |ticks| Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32;
        Ok(Self {
            cpu: time(stat.field(14) + stat.field(15)),
            children_cpu: time(stat.field(16) + stat.field(17)),
            resident_bytes: stat.field(24) * rustix::param::page_size() as u64,
        })
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Differs from machine to machine, and from one boot to the next.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// The same clock for every process of a machine. It runs on while the machine is suspended.
pub fn time_since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}

/// Undoes [`raise_descriptor_limit`], for a program that this process starts or becomes.
pub fn set_descriptor_limit(limit: Option<u64>) {
    // If the hard limit has been lowered since, the present one stays.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, ..getrlimit(Resource::Nofile) });
}

/// Returns only if it fails.
pub fn become_program(mut command: Command) -> io::Error {
    crate::logging::finish(|| ());
    set_descriptor_limit(original_descriptor_limit());
    command.exec()
}

/// The soft limit that this process was started with. `None` is no limit.
pub fn original_descriptor_limit() -> Option<u64> {
    static ORIGINAL: LazyLock<Option<u64>> = LazyLock::new(|| getrlimit(Resource::Nofile).current);
    *ORIGINAL
}

/// Every node costs the GCS descriptors, and the usual soft limit is 1,024.
pub fn raise_descriptor_limit() {
    original_descriptor_limit();
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// Resolves to the number of the first SIGINT, SIGTERM or SIGHUP from now on. A SIGHUP that `nohup` ignores stays
/// ignored.
pub fn stop_signal() -> impl Future<Output = i32> {
    const IGNORED_SIGNALS: usize = 33;
    let under_nohup = Stat::of(std::process::id()).is_ok_and(|stat| stat.field(IGNORED_SIGNALS) & 1 == 1);
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter();
    let arrivals = kinds.chain((!under_nohup).then(SignalKind::hangup)).map(|kind| {
        let mut signal = signal(kind).expect("these signals can be handled");
        Box::pin(async move {
            signal.recv().await;
            kind.as_raw_value()
        })
    });
    futures_util::FutureExt::map(futures_util::future::select_all(arrivals), |(number, ..)| number)
}

/// The name of threads whose panics are caught and reported as errors.
pub const GUARDED_THREAD: &str = "guarded";

/// A panic means a broken invariant. Ending the process is safer than tokio's default of carrying on without the
/// task, since a restart recovers from the store.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some(GUARDED_THREAD) {
            report(panic);
            std::process::abort();
        }
    }));
}
