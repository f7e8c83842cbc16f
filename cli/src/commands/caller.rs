//! What a run takes with it from the shell that submits it.

use std::collections::BTreeMap;
use std::env::VarError;
use std::path::PathBuf;

use anyhow::bail;
use muster_common::text;
use muster_proto::v1::{RunRef, Tools};
use rustix::fs::Mode;

/// How a shell finds programs and libraries, and its language. None is a secret.
const TOOLS: [&str; 7] =
    ["PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG"];
/// The token, and those that describe this shell or the run that it is in, and would be wrong for another.
const NEVER_PASSED: &str = "_ MUSTER_TOKEN HOME USER LOGNAME SHELL PWD OLDPWD SHLVL HOSTNAME CUDA_VISIBLE_DEVICES RANK NODE_RANK GROUP_RANK WORLD_SIZE LOCAL_RANK \
    LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT MUSTER_RUN_ID MUSTER_ATTEMPT MUSTER_TASK MUSTER_LINE MUSTER_CPUS MUSTER_END_TIME \
    MUSTER_OWNER MUSTER_SHIM";

#[derive(clap::Args)]
pub struct Variables {
    /// Set a variable, or pass one on from here if there is no `=`; may be repeated
    #[arg(long, value_name = "K[=V]")]
    env: Vec<String>,

    #[arg(long, hide = true)]
    configured_env: Vec<String>,

    /// Pass on all of this shell's variables
    #[arg(long)]
    pub env_all: bool,
}

impl Variables {
    /// Of the config file's list, it has only the entries that `take_configured` picks.
    pub fn into_map(self, take_configured: impl Fn(&str) -> bool) -> anyhow::Result<BTreeMap<String, String>> {
        // Where the flag is not given, it has the file's list as its default.
        let given = if self.env == self.configured_env { &[] } else { &self.env[..] };
        let entries = self.configured_env.iter().filter(|entry| take_configured(entry)).chain(given);
        let latest = BTreeMap::from_iter(entries.map(|entry| (entry.split('=').next(), entry)));
        let is_passed =
            |name: &str| self.env_all && !is_tool(name) && NEVER_PASSED.split(' ').all(|never| never != name);
        own_variables()
            .filter(|(name, _)| is_passed(name))
            .map(Ok)
            .chain(latest.into_values().map(|it| parse_variable(it)))
            .collect()
    }
}

/// Files are made as privately as they would be here, even if the environment `is_clean`.
pub fn tools(is_clean: bool) -> Tools {
    // It can be read only by setting it.
    let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(umask);
    Tools {
        variables: own_variables().filter(|(name, _)| !is_clean && is_tool(name)).collect(),
        umask: Some(umask.bits()),
    }
}

/// The owner of what is run under the cluster's token. A container's user may have only a number.
pub fn login_name() -> String {
    let given = ["MUSTER_OWNER", "LOGNAME", "USER"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    given
        .or_else(|| whoami::fallible::username().ok())
        .unwrap_or_else(|| rustix::process::getuid().as_raw().to_string())
}

/// For a change to the run.
pub fn signed(id: String) -> RunRef {
    RunRef { id, by: login_name() }
}

/// As the shell has it, since the target of a symbolic link may be another path on another machine.
pub fn directory() -> anyhow::Result<String> {
    let real = std::env::current_dir()
        .map_err(|error| anyhow::anyhow!("this directory is gone ({error}): change to another"))?;
    let is_same = |path: &PathBuf| path.is_absolute() && path.canonicalize().is_ok_and(|path| path == real);
    let path = std::env::var_os("PWD").map(PathBuf::from).filter(is_same).unwrap_or(real);
    path.into_os_string()
        .into_string()
        .map_err(|_| anyhow::anyhow!("this directory's name is not UTF-8: change to another"))
}

fn own_variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

fn is_tool(name: &str) -> bool {
    const LOCALE: [&str; 7] = ["ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME"];
    TOOLS.contains(&name) || name.strip_prefix("LC_").is_some_and(|category| LOCALE.contains(&category))
}

fn parse_variable(entry: &str) -> anyhow::Result<(String, String)> {
    Ok(match entry.split_once('=') {
        Some((name, value)) => (name.into(), value.into()),
        None => (
            entry.into(),
            match std::env::var(entry) {
                Ok(value) => value,
                Err(VarError::NotPresent) => {
                    bail!("--env {0}: it is not set here; write NAME=VALUE", text::excerpt(entry))
                }
                Err(VarError::NotUnicode(_)) => bail!("--env {0}: its value here is not UTF-8", text::excerpt(entry)),
            },
        ),
    })
}
