//! `muster submit`. A script's directives become flags, which go before those of the command line.

mod launcher;
mod sbatch;
mod script;
#[cfg(test)]
mod tests;
mod units;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;
use muster_common::settings;

use self::sbatch::Job;
use self::script::Script;
pub use self::script::has_directives;
use super::Receipt;
use super::run::{self, Attendance, Options};
use crate::client::Client;
use crate::terminal::note;

const HELP: &str = "\
Examples:
  muster submit train.sh
  muster submit --gpus 2 --after prepare train.sh --epochs 3

Before its first command, a script may have lines such as `#MUSTER --cpus 4`, with any of these flags, and Slurm's
`#SBATCH` lines. The command line goes before #MUSTER lines, and those before #SBATCH lines.";

/// Queue a batch script as it is now, and print the run's id
#[derive(clap::Args)]
#[command(after_help = HELP, args_override_self = true)]
pub struct Submit {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    receipt: Receipt,

    /// The script and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SCRIPT")]
    command: Vec<String>,
}

/// What one `#MUSTER` line may hold.
#[derive(clap::Parser)]
#[command(args_override_self = true, disable_help_flag = true)]
struct Line {
    #[command(flatten)]
    options: Options,
}

/// A script whose directives have been checked.
pub struct Batch {
    script: Script,
    /// If it has `#SBATCH` lines.
    job: Option<Job>,
}

impl Batch {
    fn parse(script: Script) -> anyhow::Result<Self> {
        for directive in &script.muster {
            let words = ["#MUSTER"].into_iter().chain(directive.words.iter().map(String::as_str));
            settings::check::<Line>(words).with_context(|| format!("line {}", directive.line))?;
        }
        let job = (!script.sbatch.is_empty()).then(|| Job::read(&script)).transpose()?;
        Ok(Self { script, job })
    }

    /// The command line that means what `typed` and the directives mean together.
    pub fn arguments(&self, mut typed: Vec<OsString>) -> Vec<OsString> {
        let mut flags = vec![format!("--name={}", self.script.name)];
        flags.extend(self.job.iter().flat_map(Job::flags));
        flags.extend(self.script.muster.iter().flat_map(|directive| directive.words.clone()));
        let start = typed.iter().position(|word| word == "submit").map_or(typed.len(), |at| at + 1);
        typed.splice(start..start, flags.into_iter().map(OsString::from));
        typed
    }
}

impl Submit {
    pub fn read(&self) -> anyhow::Result<Batch> {
        let path = PathBuf::from(&self.command[0]);
        Script::read(&path).and_then(Batch::parse).with_context(|| path.display().to_string())
    }

    pub async fn run(mut self, Batch { script, job }: Batch, client: &Client) -> anyhow::Result<()> {
        if job.as_ref().is_some_and(|job| job.exports_all) {
            self.options.pass_all_variables();
        }
        let mut request = self.options.into_request()?;
        let spec = request.spec.get_or_insert_default();
        job.iter().for_each(|job| job.rescale(&mut spec.resources));
        launcher::install(spec, &script, job.as_ref(), self.command)?;
        if job.is_some() {
            // Scripts do arithmetic with SLURM_JOB_ID. Sixteen decimal digits are an id and a number alike.
            request.id = fastrand::u64(10u64.pow(15)..10u64.pow(16)).to_string();
        }
        let run = run::submit(client, request).await?;
        for remark in script.remark().into_iter().chain(job.iter().flat_map(Job::remarks)) {
            note(format_args!("muster: {remark}"));
        }
        run::announce(client, &run, Attendance { receipt: self.receipt, ..Attendance::default() }).await
    }
}
