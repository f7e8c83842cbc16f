//! A cgroup for each command, below the raylet's own.
//!
//! Moving a process between cgroups can take longer than a short command does. So it is a shim that has the cgroup, and
//! lives in it. Its commands, one at a time, are born there. The shim steps out only to freeze or kill one. Sharing the
//! cgroup gives a command no hold on the shim: what it may signal, and whether it may move, depend on its account alone.

mod freezer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use cgroups_rs::cpu::CpuController;
use cgroups_rs::freezer::FreezerController;
use cgroups_rs::memory::MemController;
use cgroups_rs::{CgroupPid, Controller};
use muster_common::resources::{CPU, MEMORY};
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

pub use self::freezer::Freezer;
use crate::detect::{CgroupDir, Cgroups};

/// In v2 a cgroup that passes controllers on to its children cannot hold processes itself, so the raylet moves here.
const RAYLET_LEAF: &str = "muster-raylet";
/// To the kernel, the caller itself.
const ITSELF: CgroupPid = CgroupPid { pid: 0 };
/// The shim and the kernel's own records are counted too, and need some of this.
const SMALLEST_LIMIT: u64 = 8 << 20;
const NEGLIGIBLE_MEMORY: u64 = 2 << 20;

/// Where commands' cgroups are made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parent {
    memory: PathBuf,
    /// `None` if only memory is delegated.
    cpu: Option<PathBuf>,
    is_v2: bool,
    /// `None` if commands can be paused and killed only by signals.
    freezer: Option<FreezerParent>,
}

/// It may be in v2 while the controllers are in v1.
#[derive(Clone, Serialize, Deserialize)]
struct FreezerParent {
    path: PathBuf,
    is_v2: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Limits {
    pub cpus: f64,
    pub memory: Option<u64>,
    /// What earlier commands have left in the cgroup, which this one does not pay for.
    pub left_behind: u64,
}

impl Limits {
    pub fn of(resources: &BTreeMap<String, f64>) -> Self {
        let granted = |name| resources.get(name).copied().filter(|amount| *amount > 0.0);
        Self {
            cpus: granted(CPU).unwrap_or_default(),
            memory: granted(MEMORY).map(|bytes| bytes as u64),
            left_behind: 0,
        }
    }
}

impl Parent {
    /// Changes nothing. The error says why commands could have no cgroups.
    pub fn find() -> anyhow::Result<Self> {
        let cgroups = Cgroups::of_this_process(Path::new("/"));
        let own = |controller| cgroups.lineage(controller).into_iter().find(|cgroup| !cgroup.0.ends_with(RAYLET_LEAF));
        let memory = own("memory").context("no memory cgroup is mounted")?;
        let is_writable = |cgroup: &CgroupDir| access(&cgroup.0, Access::WRITE_OK).is_ok();
        ensure!(is_writable(&memory), "{} is not delegated to this process", memory.0.display());
        let Some(controllers) = memory.read("cgroup.controllers") else {
            let cpu = own("cpu").filter(|cpu| is_writable(cpu) && cpu.read("cpu.shares").is_some());
            // v1 comes first, since a shim enters it more quickly.
            let freezers = own("freezer").into_iter().chain(cgroups.unified()).filter(is_writable);
            let freezer = freezers.map(FreezerParent::at).next();
            return Ok(Self { memory: memory.0, cpu: cpu.map(|cpu| cpu.0), is_v2: false, freezer });
        };
        let has = |controller| controllers.split(' ').any(|name| name == controller);
        ensure!(has("memory"), "the memory controller is not delegated to {}", memory.0.display());
        let ours = std::process::id().to_string();
        let is_alone = memory.read("cgroup.procs").is_some_and(|pids| pids.lines().all(|pid| pid == ours));
        ensure!(is_alone || is_root(&memory.0), "other processes share {}", memory.0.display());
        let freezer = Some(FreezerParent::at(memory.clone()));
        Ok(Self { cpu: has("cpu").then(|| memory.0.clone()), memory: memory.0, is_v2: true, freezer })
    }

    /// Once for the process, which `muster up` shares among raylets.
    pub fn prepared() -> Result<Self, String> {
        static PREPARED: LazyLock<Result<Parent, String>> =
            LazyLock::new(|| Parent::find().and_then(Parent::prepare).map_err(|error| format!("{error:#}")));
        PREPARED.clone()
    }

    fn prepare(self) -> anyhow::Result<Self> {
        if self.is_v2 {
            let leaf = MemController::new(self.raylets_own(&self.memory), true);
            leaf.create();
            leaf.add_task_by_tgid(&ITSELF).context("cannot move into a cgroup of its own")?;
            let controllers = if self.cpu.is_some() { "+memory +cpu" } else { "+memory" };
            std::fs::write(self.memory.join("cgroup.subtree_control"), controllers)
                .with_context(|| format!("cannot pass on the controllers of {}", self.memory.display()))?;
        }
        Ok(self)
    }

    pub fn version(&self) -> &'static str {
        if self.is_v2 { "v2" } else { "v1" }
    }

    pub fn child(&self, name: &str) -> Cgroup {
        self.controllers_at(|parent| parent.join(name))
    }

    pub fn names_of_children(&self) -> impl Iterator<Item = String> {
        let parents = [&self.memory].into_iter().chain(&self.cpu).chain(self.freezer.as_ref().map(|it| &it.path));
        let entries = parents.flat_map(std::fs::read_dir).flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    fn raylets_own(&self, parent: &Path) -> PathBuf {
        if self.is_v2 && !is_root(parent) { parent.join(RAYLET_LEAF) } else { parent.into() }
    }

    fn controllers_at(&self, path: impl Fn(&Path) -> PathBuf) -> Cgroup {
        Cgroup {
            memory: MemController::new(path(&self.memory), self.is_v2),
            cpu: self.cpu.as_ref().map(|parent| CpuController::new(path(parent), self.is_v2)),
            freezer: self.freezer.as_ref().map(|parent| FreezerController::new(path(&parent.path), parent.is_v2)),
            parent: self.clone(),
            limits: None,
        }
    }
}

impl FreezerParent {
    fn at(cgroup: CgroupDir) -> Self {
        Self { is_v2: cgroup.read("cgroup.controllers").is_some(), path: cgroup.0 }
    }
}

/// The real root, and not the top of a container's view.
fn is_root(v2_cgroup: &Path) -> bool {
    !v2_cgroup.join("cgroup.type").exists()
}

pub struct Cgroup {
    memory: MemController,
    cpu: Option<CpuController>,
    freezer: Option<FreezerController>,
    parent: Parent,
    /// As last set.
    limits: Option<Limits>,
}

impl Cgroup {
    /// Makes it, and moves in. The process must have one thread.
    pub fn enter(&self) -> anyhow::Result<()> {
        let enter = |controller: &dyn Controller, is_v2: bool| {
            controller.create();
            // A thread that moves only itself need not wait for the rest of the machine.
            let moved = if is_v2 { controller.add_task_by_tgid(&ITSELF) } else { controller.add_task(&ITSELF) };
            moved.with_context(|| format!("cannot enter {}", controller.path().display()))
        };
        enter(&self.memory, self.parent.is_v2)?;
        if self.parent.is_v2 {
            return Ok(());
        }
        if let Some(cpu) = &self.cpu {
            enter(cpu, false)?;
        }
        if let Some((freezer, parent)) = self.freezer.as_ref().zip(self.parent.freezer.as_ref()) {
            // Signals then do its work, so a failure is no reason to go without limits.
            let _ = enter(freezer, parent.is_v2);
        }
        Ok(())
    }

    /// Moves out, and removes it.
    pub fn leave(&self) {
        self.outside().controllers().for_each(|controller| _ = controller.add_task_by_tgid(&ITSELF));
        self.remove();
    }

    /// It may block for a moment. One that is not empty stays, until the raylet next starts.
    pub fn remove(&self) {
        self.controllers().for_each(|controller| _ = controller.delete());
    }

    pub fn set_limits(&mut self, limits: Limits) -> anyhow::Result<()> {
        let before = self.limits.take();
        if let Some(cpu) = &self.cpu
            && before.is_none_or(|before| before.cpus != limits.cpus)
        {
            let (each, least, most) = if cpu.v2() { (100.0, 1.0, 10_000.0) } else { (1024.0, 2.0, 262_144.0) };
            cpu.set_shares((limits.cpus * each).clamp(least, most) as u64)?;
        }
        if before.is_none_or(|before| (before.memory, before.left_behind) != (limits.memory, limits.left_behind)) {
            let bytes = limits.memory.map_or(-1, |bytes| (bytes.max(SMALLEST_LIMIT) + limits.left_behind) as i64);
            // Swap must not stretch the limit. In v1 its figure includes memory, and can never be the lower of the two.
            // A kernel that does not count swap refuses these two writes.
            let _ = self.memory.set_memswap_limit(-1);
            self.memory.set_limit(bytes)?;
            let _ = self.memory.set_memswap_limit(if self.memory.v2() { bytes.min(0) } else { bytes });
        }
        self.limits = Some(limits);
        Ok(())
    }

    /// Between commands: the memory that earlier ones have left, as in /dev/shm.
    pub fn memory_left_behind(&self) -> u64 {
        let directory = self.directory();
        // The total is much quicker to read than its parts.
        if directory.memory_charged() < Some(NEGLIGIBLE_MEMORY) { 0 } else { directory.shared_memory().unwrap_or(0) }
    }

    /// To start a raylet, its supervisor may have had to take v2's controllers away, and the limits with them.
    pub fn may_have_lost_limits(&self) -> bool {
        self.directory().read("memory.max").is_some_and(|limit| limit == "max")
    }

    pub fn freezer(&self) -> Option<Freezer> {
        Some(Freezer { own: self.freezer.clone()?, outside: self.outside().freezer? })
    }

    /// For reading its figures.
    pub(crate) fn directory(&self) -> CgroupDir {
        CgroupDir(self.memory.path().into())
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.memory.procs().into_iter().map(|process| process.pid as u32)
    }

    fn outside(&self) -> Self {
        self.parent.controllers_at(|parent| self.parent.raylets_own(parent))
    }

    /// One for each hierarchy.
    fn controllers(&self) -> impl Iterator<Item = &dyn Controller> {
        let others = [self.cpu.as_ref().map(|it| it as &dyn Controller), self.freezer.as_ref().map(|it| it as _)];
        let others = others.into_iter().flatten().filter(|other| other.path() != self.memory.path());
        [&self.memory as &dyn Controller].into_iter().chain(others)
    }
}
