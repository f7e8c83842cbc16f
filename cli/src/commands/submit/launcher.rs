//! The lines of `sh` that start a stored script on its node.

use anyhow::{Context, bail};
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_proto::v1::RunSpec;

use super::sbatch::{Job, Per};
use super::script::Script;
use super::units;
use crate::commands::stored::{self, quote};

/// The file is deleted before the script starts, so none is left however that ends.
const UNPACK: &str = r#"set -e
muster_dir=$(mktemp -d)
printf %s "$MUSTER_PROGRAM" >"$muster_dir/script"
exec 7<"$muster_dir/script"
rm -r "$muster_dir"
unset MUSTER_PROGRAM MUSTER_START
"#;

/// What is known only on the node. Each task of an array has a job id of its own, as in Slurm.
const IDENTITY: &str = r#"SLURM_JOB_ID=$MUSTER_RUN_ID
if [ -n "$MUSTER_TASK" ]; then
  export SLURM_ARRAY_JOB_ID="$MUSTER_RUN_ID" SLURM_ARRAY_TASK_ID="$MUSTER_TASK"
  SLURM_JOB_ID=${MUSTER_RUN_ID%????????}$MUSTER_TASK
fi
export SLURM_JOB_ID SLURM_JOBID="$SLURM_JOB_ID" SLURM_NODEID="${RANK:-0}" SLURM_PROCID="${RANK:-0}" SLURM_LOCALID=0
export SLURM_NNODES="${WORLD_SIZE:-1}" SLURM_JOB_NUM_NODES="${WORLD_SIZE:-1}"
export SLURMD_NODENAME="$(uname -n)" SLURM_JOB_USER="$MUSTER_OWNER"
[ "$SLURM_NNODES" != 1 ] || export SLURM_NODELIST="$SLURMD_NODENAME" SLURM_JOB_NODELIST="$SLURMD_NODENAME"
[ "$MUSTER_ATTEMPT" = 0 ] || export SLURM_RESTART_COUNT="$MUSTER_ATTEMPT"
"#;

/// `command` is the script's path and its arguments.
pub fn install(spec: &mut RunSpec, script: &Script, job: Option<&Job>, command: Vec<String>) -> anyhow::Result<()> {
    let mut start = UNPACK.to_owned();
    if let Some(job) = job {
        // They would be those of the job that submits this one.
        spec.env.retain(|name, _| !name.starts_with("SLURM_"));
        start += IDENTITY;
        start
            .extend(variables(spec, job).iter().map(|(name, value)| format!("export SLURM_{name}={}\n", quote(value))));
        if spec.output.is_empty() {
            start += &redirections(spec, job)?;
        }
    }
    let interpreter = Vec::from_iter(script.interpreter.iter().map(|word| quote(word))).join(" ");
    start += &format!("exec {interpreter} /proc/$$/fd/7 \"$@\"\n");
    stored::install(spec, start, script.text.clone(), command);
    Ok(())
}

/// They follow what the run asks for, which a flag may have changed.
fn variables(spec: &RunSpec, job: &Job) -> Vec<(&'static str, String)> {
    let amount = |name| spec.resources.get(name).map_or(0, |amount| amount.ceil() as u64);
    let (cpus, mebibytes, tasks) = (amount(CPU).max(1), amount(MEMORY) >> 20, job.tasks_per_node());
    let all_tasks = job.tasks.map(|_| tasks * u64::from(spec.replicas.unwrap_or(1)));
    let extent = spec.array.as_ref().and_then(|array| units::extent(&array.indexes));
    let is_per_cpu = matches!(job.memory, Some((_, Per::Cpu)));
    let numbers = [
        ("CPUS_ON_NODE", Some(cpus)),
        ("JOB_CPUS_PER_NODE", Some(cpus)),
        ("CPUS_PER_TASK", job.cpus.map(|_| (cpus / tasks).max(1))),
        ("NTASKS", all_tasks),
        ("NPROCS", all_tasks),
        ("NTASKS_PER_NODE", matches!(job.tasks, Some((_, Per::Node))).then_some(tasks)),
        ("MEM_PER_NODE", (mebibytes > 0 && !is_per_cpu).then_some(mebibytes)),
        ("MEM_PER_CPU", is_per_cpu.then_some(mebibytes / cpus)),
        ("GPUS_ON_NODE", Some(amount(GPU)).filter(|gpus| *gpus > 0)),
        ("ARRAY_TASK_MIN", extent.map(|(lowest, ..)| lowest.into())),
        ("ARRAY_TASK_MAX", extent.map(|(_, highest, _)| highest.into())),
        ("ARRAY_TASK_COUNT", extent.map(|(.., count)| count)),
    ];
    let numbers = numbers.into_iter().filter_map(|(name, number)| Some((name, number?.to_string())));
    numbers.chain([("JOB_NAME", spec.name.clone()), ("SUBMIT_DIR", spec.caller_dir.clone())]).collect()
}

fn redirections(spec: &RunSpec, job: &Job) -> anyhow::Result<String> {
    let default = file_name(if spec.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" })?;
    let output = job.output.as_ref().unwrap_or(&default);
    let error = job.error.as_ref().unwrap_or(output);
    // One replica would otherwise erase what another has written.
    let empty = if job.appends || spec.replicas.is_some() { "" } else { r#": >"$muster_out" 2>"$muster_err""# };
    Ok(format!(
        r#"muster_out={output} muster_err={error}
mkdir -p -- "$(dirname -- "$muster_out")" "$(dirname -- "$muster_err")"
printf 'muster: the script writes its output to %s\n' "$muster_out" >&2
{empty}
exec >>"$muster_out" 2>>"$muster_err"
"#
    ))
}

/// One of Slurm's patterns, as a word of `sh`.
pub fn file_name(pattern: &str) -> anyhow::Result<String> {
    let (mut word, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) = after.split_at(after.find(|it: char| !it.is_ascii_digit()).unwrap_or(after.len()));
        let (letter, after) = after.split_at_checked(1).context("write %% for a % that stands for itself")?;
        let width = width.parse::<u8>().unwrap_or(1).clamp(1, 10);
        let padded = |number: &str| format!(r#""$(printf %0{width}d "{number}")""#);
        word += &quote(before);
        word += &match letter {
            "%" => "%".into(),
            "j" | "J" => r#""$SLURM_JOB_ID""#.into(),
            "A" => r#""$MUSTER_RUN_ID""#.into(),
            // Slurm's number for a job that is not an array.
            "a" => padded("${MUSTER_TASK:-4294967294}"),
            "n" | "t" => padded("$SLURM_NODEID"),
            "N" => r#""${SLURMD_NODENAME%%.*}""#.into(),
            "s" => "batch".into(),
            "u" => r#""$SLURM_JOB_USER""#.into(),
            "x" => r#""$SLURM_JOB_NAME""#.into(),
            _ => bail!("there is no %{letter}: write %j, %A, %a, %x, %u, %N, %n or %%"),
        };
        rest = after;
    }
    Ok(word + &quote(rest))
}
