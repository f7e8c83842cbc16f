//! `muster bench`. The benchmarks are a program of their own, so that building `muster` does not compile them.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;

use super::Flags;
use crate::{Failure, parse};

const SUBCOMMAND: &str = "bench";

pub const EXAMPLES: &str = "\
Examples:
  muster bench tasks --python .venv/bin/python
  muster bench reporting
  muster bench ray --python .venv/bin/python --only kv,sync";

/// Measure the GCS under simulated fleets, on loopback
#[derive(clap::Args)]
#[command(disable_help_flag = true, after_help = EXAMPLES)]
pub(super) struct Unparsed {
    /// `muster bench --help` lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Becomes `muster-bench`, with all of `muster`'s arguments but the subcommand. Returns only if it fails.
pub(super) fn exec(mut arguments: Vec<OsString>) -> anyhow::Result<()> {
    let program = super::installed_program("muster-bench")?;
    let subcommand = arguments.iter().position(|argument| argument == SUBCOMMAND).expect("it was parsed");
    arguments.remove(subcommand);
    Err(Command::new(&program).args(&arguments[1..]).exec()).context(format!("cannot start {}", program.display()))
}

/// Reads the arguments of `muster-bench` as those of `muster bench`, so that both have one help and one config file.
pub fn parse_flags<Bench: clap::Args>(arguments: Vec<OsString>) -> Result<Bench, Failure> {
    let arguments = ["muster".into(), SUBCOMMAND.into()].into_iter().chain(arguments.into_iter().skip(1));
    match parse::<Flags<Bench>>(arguments.collect())?.command {
        super::Command::Bench(bench) => Ok(bench),
        _ => unreachable!("the subcommand was given"),
    }
}
