//! Limits from cgroups v1 and v2: this process's own, and those of every parent that it can see.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Figure;

/// One cgroup's directory.
#[derive(Clone, Debug, PartialEq)]
pub struct CgroupDir(pub PathBuf);

pub struct Cgroups {
    root: PathBuf,
    memberships: String,
    mounts: String,
}

impl Cgroups {
    /// `root` is `/`, except in tests.
    pub fn of_this_process(root: &Path) -> Self {
        let read = |file| String::from_utf8_lossy(&std::fs::read(root.join(file)).unwrap_or_default()).into_owned();
        Self { root: root.to_owned(), memberships: read("proc/self/cgroup"), mounts: read("proc/self/mountinfo") }
    }

    pub fn cpu_limits(&self) -> Vec<Figure> {
        let quotas = self.lineage("cpu").into_iter().flat_map(|cgroup| {
            let v2 = cgroup.limit("cpu.max", |text| ratio(text.split_once(' ')?));
            [v2, cgroup.limit("cpu.cfs_quota_us", |quota| ratio((quota, &cgroup.read("cpu.cfs_period_us")?)))]
        });
        let sets = self.lineage("cpuset").into_iter().flat_map(|cgroup| {
            ["cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus"].map(|file| cgroup.limit(file, count_cpus))
        });
        quotas.chain(sets).flatten().collect()
    }

    pub fn memory_limits(&self) -> Vec<Figure> {
        let limits = self.lineage("memory").into_iter().flat_map(|cgroup| {
            // v1 also tells of parents that a container cannot see.
            let inherited = cgroup.limit("memory.stat", |stat| Some(field(stat, "hierarchical_memory_limit")? as f64));
            let [v2, v1] =
                ["memory.max", "memory.limit_in_bytes"].map(|file| cgroup.limit(file, |text| text.parse().ok()));
            [v2, v1, inherited]
        });
        limits.flatten().collect()
    }

    /// The process's cgroup in v2, which a hybrid host mounts too.
    pub fn unified(&self) -> Option<CgroupDir> {
        // No hierarchy of v1 can have this name.
        self.lineage("v2").into_iter().next()
    }

    /// The process's cgroup for `controller`, then its parents. On a hybrid host, v1 has the controllers it names.
    pub fn lineage(&self, controller: &str) -> Vec<CgroupDir> {
        let names = |list: &str| list.split(',').any(|name| name == controller);
        let memberships = || self.memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = memberships().find(|(controllers, _)| names(controllers));
        let Some((_, path)) = v1.or_else(|| memberships().find(|(controllers, _)| controllers.is_empty())) else {
            return Vec::new();
        };
        let mounts = self.mounts.lines().filter_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let mount = Vec::from_iter(mount.split(' '));
            let filesystem = Vec::from_iter(filesystem.split(' '));
            let is_ours = if v1.is_some() {
                filesystem[0] == "cgroup" && names(filesystem.get(2)?)
            } else {
                filesystem[0] == "cgroup2"
            };
            is_ours.then_some((unescape(mount.get(3)?), unescape(mount.get(4)?)))
        });
        let lineages = mounts.flat_map(|(mounted_from, mount_point)| {
            let top = self.root.join(mount_point.trim_start_matches('/'));
            // A container is often shown only its own cgroup, at the top of the mount.
            let below = Path::new(path).strip_prefix(mounted_from).ok();
            Vec::from_iter(below.into_iter().flat_map(Path::ancestors).map(|relative| CgroupDir(top.join(relative))))
        });
        lineages.collect()
    }
}

impl CgroupDir {
    pub fn cpu_time(&self) -> Option<Duration> {
        let v2 = || Some(Duration::from_micros(field(&self.read("cpu.stat")?, "usage_usec")?));
        v2().or_else(|| Some(Duration::from_nanos(self.read("cpuacct.usage")?.parse().ok()?)))
    }

    /// What cannot be given up without swapping.
    pub fn memory_held(&self) -> Option<u64> {
        let stat = self.read("memory.stat")?;
        Some(field(&stat, "anon").or_else(|| field(&stat, "rss"))? + field(&stat, "shmem").unwrap_or(0))
    }

    /// What files in a tmpfs, and shared memory, take. It stays when their processes have gone.
    pub fn shared_memory(&self) -> Option<u64> {
        field(&self.read("memory.stat")?, "shmem")
    }

    /// Page cache included.
    pub fn memory_charged(&self) -> Option<u64> {
        self.read("memory.current").or_else(|| self.read("memory.usage_in_bytes"))?.parse().ok()
    }

    pub fn oom_kills(&self) -> Option<u64> {
        field(&self.read("memory.events").or_else(|| self.read("memory.oom_control"))?, "oom_kill")
    }

    /// Without the page cache that the kernel would give up first.
    pub fn memory_in_use(&self) -> Option<u64> {
        let used = self.memory_charged()?;
        let stat = self.read("memory.stat").unwrap_or_default();
        Some(used.saturating_sub(field(&stat, "total_inactive_file").or(field(&stat, "inactive_file")).unwrap_or(0)))
    }

    pub fn read(&self, file: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.0.join(file)).ok()?.trim().to_owned())
    }

    /// `max`, `-1` and an empty list all mean that there is no limit here.
    fn limit(&self, file: &str, parse: impl Fn(&str) -> Option<f64>) -> Option<Figure> {
        let value = parse(&self.read(file)?).filter(|value| *value > 0.0)?;
        Some(Figure { value, source: self.0.join(file).display().to_string(), cgroup: Some(self.clone()) })
    }
}

fn ratio((quota, period): (&str, &str)) -> Option<f64> {
    Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
}

/// Reads a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<f64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<f64>().ok()? - first.parse::<f64>().ok()? + 1.0)
    };
    list.split(',').map(count).sum()
}

fn field(stat: &str, name: &str) -> Option<u64> {
    stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// mountinfo writes spaces and backslashes, which systemd's names are full of, in octal.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\134", "\\")
}
