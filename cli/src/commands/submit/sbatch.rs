//! What `#SBATCH` lines mean here.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{signals, text};

use super::launcher::file_name;
use super::script::Script;
use super::units;

/// Slurm starts a job again after a node's failure, unless it is told not to.
const RETRIES: u32 = 5;
const SHORT_NAMES: &str = "Aaccount aarray bbegin Cconstraint ccpus-per-task Dchdir ddependency eerror Ggpus Hhold iinput \
    Jjob-name Llicenses Mclusters Nnodes nntasks ooutput ppartition Qquiet qqos ttime vverbose Wwait wnodelist xexclude";
const READ: &str = "array chdir cpus-per-gpu cpus-per-task dependency error export gpus gpus-per-node gpus-per-task gres \
    job-name mem mem-per-cpu mem-per-gpu no-requeue nodelist nodes ntasks ntasks-per-node open-mode output requeue signal \
    tasks-per-node time";
/// These say who pays, who is told, or in which of a site's queues a job waits.
const IGNORED: &str = "account comment mail-type mail-user parsable partition qos quiet verbose wckey";
const WITHOUT_VALUE: &str = "no-requeue parsable quiet requeue verbose";
const REFUSED: [(&str, &str); 8] = [
    ("constraint exclude prefer", "choose nodes with `#MUSTER --label KEY=VALUE`"),
    ("exclusive", "ask for all of a node's CPUs with --cpus-per-task"),
    ("begin hold", "use --dependency, or `muster hold`"),
    ("nice priority", "write `#MUSTER --priority N`"),
    ("licenses tmp", "write `#MUSTER --resource NAME=N`"),
    ("input", "write `exec <FILE` in the script"),
    ("wait", "use `muster wait $(muster submit SCRIPT)`"),
    ("clusters", "choose the cluster with `muster submit --gcs`"),
];

#[derive(Clone, Copy)]
pub enum Per {
    Job,
    Node,
    Task,
    Cpu,
    Gpu,
}

#[derive(Default)]
pub struct Job {
    /// Those that do not depend on another line.
    flags: Vec<String>,
    ignored: BTreeSet<&'static str>,
    nodes: Option<u32>,
    pub tasks: Option<(u32, Per)>,
    pub cpus: Option<(u32, Per)>,
    gpus: Option<(u32, Per)>,
    /// In MiB.
    pub memory: Option<(u64, Per)>,
    minutes: Option<u64>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
    pub exports_all: bool,
}

impl Job {
    pub fn read(script: &Script) -> anyhow::Result<Self> {
        let mut job = Self { flags: vec![format!("--retries={RETRIES}")], exports_all: true, ..Self::default() };
        for directive in &script.sbatch {
            let mut words = directive.words.iter().map(String::as_str);
            while let Some(word) = words.next() {
                let place = || format!("line {}: #SBATCH {}", directive.line, text::excerpt(word));
                job.read_option(word, &mut words).with_context(place)?;
            }
        }
        job.check_tasks(script)?;
        Ok(job)
    }

    fn read_option<'a>(&mut self, word: &'a str, rest: &mut impl Iterator<Item = &'a str>) -> anyhow::Result<()> {
        let (name, attached) = option(word)?;
        if let Some((_, advice)) = REFUSED.iter().find(|(names, _)| has(names, name)) {
            bail!("Muster has no --{name}: {advice}");
        }
        let value = if has(WITHOUT_VALUE, name) { "" } else { attached.or_else(|| rest.next()).context("no value")? };
        let mut flag = |name: &str, value: &str| self.flags.push(format!("--{name}={value}"));
        match name {
            "job-name" => flag("name", value),
            "chdir" => flag("cwd", value),
            "requeue" => flag("retries", &RETRIES.to_string()),
            "no-requeue" => flag("retries", "0"),
            "nodelist" => {
                ensure!(!value.contains([',', '[', '/']), "name one node, or choose several with `#MUSTER --label`");
                flag("node", value);
            }
            "array" => {
                let (indexes, most) = value.split_once('%').unwrap_or((value, "0"));
                units::extent(indexes).context("expected indexes such as 0-99, 0-90:10 or 1,4,7-9%2")?;
                flag("array", indexes);
                if most != "0" {
                    flag("max-parallel", &units::count(most)?.to_string());
                }
            }
            "dependency" => {
                for condition in value.split(',') {
                    let (kind, ids) = match condition.split_once(':').filter(|_| !value.contains('?')) {
                        Some(("afterok", ids)) => ("after", ids),
                        Some(("afterany", ids)) => ("after-any", ids),
                        _ => bail!("write afterok:ID or afterany:ID, with commas between them"),
                    };
                    ids.split(':').for_each(|id| flag(kind, id));
                }
            }
            "signal" => {
                let (signal, seconds) = value.split_once('@').unwrap_or((value, "60"));
                let signal = signals::parse(signal.strip_prefix("B:").unwrap_or(signal))?;
                let seconds: u16 = seconds.parse().ok().context("expected a signal and seconds, such as USR1@120")?;
                flag("warn", &format!("{signal}@{seconds}s"));
            }
            "export" => {
                let is = |entry: &str, word| entry.eq_ignore_ascii_case(word);
                let is_set = |entry: &&str| entry.contains('=') || std::env::var(entry).is_ok();
                value.split(',').filter(is_set).for_each(|entry| flag("env", entry));
                self.exports_all = value.split(',').any(|entry| is(entry, "ALL"));
            }
            "nodes" => self.nodes = Some(units::count(value.split_once('-').map_or(value, |(least, _)| least))?),
            "ntasks" => self.tasks = Some((units::count(value)?, Per::Job)),
            "ntasks-per-node" | "tasks-per-node" => _ = self.tasks.get_or_insert((units::count(value)?, Per::Node)),
            "cpus-per-task" => self.cpus = Some((units::count(value)?, Per::Task)),
            "cpus-per-gpu" => self.cpus = Some((units::count(value)?, Per::Gpu)),
            "mem" => self.memory = Some((units::memory(value)?, Per::Node)),
            "mem-per-cpu" => self.memory = Some((units::memory(value)?, Per::Cpu)),
            "mem-per-gpu" => self.memory = Some((units::memory(value)?, Per::Gpu)),
            "gpus" => self.gpus = Some((units::gpus(value)?, Per::Job)),
            "gpus-per-node" => self.gpus = Some((units::gpus(value)?, Per::Node)),
            "gpus-per-task" => self.gpus = Some((units::gpus(value)?, Per::Task)),
            "gres" => {
                let count = if value == "gpu" { Some("1") } else { value.strip_prefix("gpu:") };
                let count = count.filter(|count| !count.contains(','));
                let count = count.context("only gpu is read: write `#MUSTER --resource NAME=N` for the others")?;
                self.gpus = Some((units::gpus(count)?, Per::Node));
            }
            "time" => self.minutes = units::minutes(value)?,
            "output" => self.output = Some(file_name(value)?),
            "error" => self.error = Some(file_name(value)?),
            "open-mode" => {
                ensure!(value.starts_with(['a', 't']), "expected append or truncate");
                self.appends = value.starts_with('a');
            }
            _ => _ = self.ignored.insert(name),
        }
        Ok(())
    }

    /// Slurm runs a script once, and the script starts the tasks. Muster has nothing that a script could do that with.
    fn check_tasks(&self, script: &Script) -> anyhow::Result<()> {
        let nodes = self.nodes.unwrap_or(1);
        for (what, amount) in [("ntasks", self.tasks), ("gpus", self.gpus)] {
            let is_even = !matches!(amount, Some((count, Per::Job)) if count % nodes != 0);
            ensure!(is_even, "#SBATCH --{what} does not divide among {nodes} nodes: write --{what}-per-node");
        }
        let is_per_gpu = matches!(self.cpus, Some((_, Per::Gpu))) || matches!(self.memory, Some((_, Per::Gpu)));
        ensure!(!is_per_gpu || self.per_node(self.gpus) > Some(0), "#SBATCH asks for an amount per GPU, and no GPU");
        const LAUNCH: &str =
            "start each node's processes with a launcher such as torchrun, or write `#MUSTER --replicas N`";
        let has_one_task = self.tasks_per_node() == 1;
        ensure!(
            nodes == 1 || has_one_task,
            "#SBATCH asks for several tasks on several nodes: ask for one on each, and {LAUNCH}"
        );
        if let Some(line) = script.line_that_runs("srun") {
            let advice =
                if has_one_task { "leave the word out, since the script itself runs on each node" } else { LAUNCH };
            bail!("line {line}: srun needs Slurm: {advice}");
        }
        if let Some(line) = script.line_that_runs("mpirun").or(script.line_that_runs("mpiexec")).filter(|_| nodes > 1) {
            bail!("line {line}: MPI cannot reach the other nodes from here: {LAUNCH}");
        }
        Ok(())
    }

    pub fn tasks_per_node(&self) -> u64 {
        self.per_node(self.tasks).unwrap_or(1)
    }

    fn per_node(&self, amount: Option<(impl Into<u64>, Per)>) -> Option<u64> {
        let (amount, per) = amount.map(|(amount, per)| (amount.into(), per))?;
        Some(match per {
            Per::Job => amount / u64::from(self.nodes.unwrap_or(1)),
            Per::Node => amount,
            Per::Task => amount.saturating_mul(self.tasks_per_node()),
            Per::Cpu => amount.saturating_mul(self.cpus_per_node()),
            Per::Gpu => amount.saturating_mul(self.per_node(self.gpus).unwrap_or(0)),
        })
    }

    fn cpus_per_node(&self) -> u64 {
        self.per_node(self.cpus).unwrap_or(self.tasks_per_node())
    }

    /// Those of `muster submit` that ask for the same.
    pub fn flags(&self) -> Vec<String> {
        let gang = self.nodes.filter(|nodes| *nodes > 1);
        let derived = [
            Some(format!("--cpus={}", self.cpus_per_node())),
            self.per_node(self.memory).map(|size| format!("--memory={size}MiB")),
            self.per_node(self.gpus).map(|count| format!("--gpus={count}")),
            self.minutes.map(|minutes| format!("--time-limit={minutes}m")),
            gang.map(|nodes| format!("--replicas={nodes}")),
            gang.map(|_| "--strategy=strict-spread".into()),
        ];
        self.flags.iter().cloned().chain(derived.into_iter().flatten()).collect()
    }

    /// For when a flag has changed the number of CPUs or GPUs that another amount is counted by.
    pub fn rescale(&self, resources: &mut BTreeMap<String, f64>) {
        let cpus = self.cpus.map(|(count, per)| (u64::from(count), per));
        for (name, amount, unit) in [(CPU, cpus, 1.0), (MEMORY, self.memory, f64::from(1 << 20))] {
            let (each, counted_by) = match amount {
                Some((each, Per::Cpu)) => (each, CPU),
                Some((each, Per::Gpu)) => (each, GPU),
                _ => continue,
            };
            let is_the_scripts = resources.get(name).copied() == self.per_node(amount).map(|all| all as f64 * unit);
            if let Some(count) = resources.get(counted_by).copied().filter(|count| is_the_scripts && *count > 0.0) {
                resources.insert(name.into(), (each as f64 * unit * count).ceil());
            }
        }
    }

    pub fn remarks(&self) -> Vec<String> {
        let names = Vec::from_iter(self.ignored.iter().map(|name| format!("--{name}")));
        let ignored = (!names.is_empty()).then(|| format!("these have no effect here: #SBATCH {}", names.join(", ")));
        let gang = self.nodes.filter(|nodes| *nodes > 1);
        let gang = gang.map(|nodes| format!("the script runs on each of the {nodes} nodes, not only on the first"));
        ignored.into_iter().chain(gang).collect()
    }
}

/// Its whole name, and its value if that is in the same word. A long name may be cut short.
fn option(word: &str) -> anyhow::Result<(&'static str, Option<&str>)> {
    const UNKNOWN: &str = "Muster does not read this: remove it, or write a flag of `muster submit` in a #MUSTER line";
    if let Some(long) = word.strip_prefix("--") {
        let (typed, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        let all = [READ, IGNORED].into_iter().chain(REFUSED.map(|(names, _)| names)).flat_map(str::split_whitespace);
        let fitting = Vec::from_iter(all.filter(|name| name.starts_with(typed)));
        let name = fitting.iter().find(|name| **name == typed || fitting.len() == 1).context(UNKNOWN)?;
        return Ok((name, value));
    }
    let short = word.strip_prefix('-').and_then(|rest| rest.split_at_checked(1));
    let (letter, value) = short.context("expected an option; put quotes around a value that has spaces")?;
    let name = SHORT_NAMES.split_whitespace().find_map(|entry| entry.strip_prefix(letter)).context(UNKNOWN)?;
    Ok((name, Some(value).filter(|value| !value.is_empty())))
}

fn has(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|each| each == name)
}
