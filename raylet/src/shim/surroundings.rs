//! What a command finds around it: its directory, its variables, and the program that its caller's shell would have run.
//!
//! All of it is looked at with the rights of the command's account.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Context;
use itertools::Itertools;
use muster_common::{Time, text};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::account::Account;
use super::protocol::{ExecSpec, NAME_VARIABLE};

/// The caller's entries come first, and the node's own after them.
const SEARCH_PATHS: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];
const ENVIRONMENTS: [&str; 2] = ["VIRTUAL_ENV", "CONDA_PREFIX"];
/// All that an owner's account gets of the raylet's variables, which may hold the secrets of whoever started it.
const OF_THE_NODE: [&str; 6] = ["PATH", "LD_LIBRARY_PATH", "LANG", "TZ", "OMP_NUM_THREADS", NAME_VARIABLE];
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

static RAYLETS_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| std::env::current_dir().unwrap_or_else(|_| "/".into()));

/// Through `/proc/self/cwd`, an owner would otherwise enter it past parents that are closed to them.
pub fn leave_raylets_directory() -> io::Result<()> {
    LazyLock::force(&RAYLETS_DIRECTORY);
    std::env::set_current_dir("/")
}

pub struct Surroundings {
    /// Absolute, and without `.` or `..`, as PWD must be.
    pub directory: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
    home: PathBuf,
}

impl Surroundings {
    /// The error says what the node lacks.
    pub fn of(spec: &ExecSpec, account: Option<&Account>) -> anyhow::Result<Self> {
        let home = account.map_or_else(|| std::env::home_dir().unwrap_or_default(), |account| account.home.clone());
        let base = if account.is_some() { &home } else { &*RAYLETS_DIRECTORY };
        let directory = base.join(&spec.caller_dir).join(expand_home(&spec.cwd, &home));
        let directory = PathBuf::from_iter(directory.components());
        may_enter(&directory).map_err(|error| {
            let shown = text::excerpt(&directory.to_string_lossy());
            anyhow::anyhow!("it cannot use the directory {shown} ({error}): choose one that it has with --cwd")
        })?;
        let has_dots = directory.iter().any(|part| part == "..");
        let directory = if has_dots { directory.canonicalize().unwrap_or(directory) } else { directory };

        let tools = ENVIRONMENTS
            .iter()
            .filter_map(|name| Some((name, spec.env.get(*name).or(spec.tools.variables.get(*name))?)));
        for (name, path) in tools {
            // A venv in a shared home links to an interpreter that may be on some nodes only.
            let python = Path::new(path).join("bin/python");
            may_enter(path.as_ref()).ok().filter(|()| python.exists() || !python.is_symlink()).with_context(|| {
                format!("it lacks your {name}, {}: install it there, or pass --clean-env", text::excerpt(path))
            })?;
        }
        Ok(Self { variables: variables(spec, account, &directory), directory, home })
    }

    pub fn resolve(&self, path: &str) -> PathBuf {
        self.directory.join(expand_home(path, &self.home))
    }

    /// Given a bare name and another PATH than its own, the standard library would start a process the slow way.
    pub fn find_program(&self, program: &str) -> PathBuf {
        let folders = self.variables.get(&OsString::from("PATH")).filter(|_| !program.contains('/'));
        let candidates =
            folders.into_iter().flat_map(std::env::split_paths).map(|it| self.directory.join(it).join(program));
        // Failing all else, one that is plainly missing, so that a folder which is closed does not give the cause.
        let rank = |path: &PathBuf| match (may_execute(path), path.is_dir()) {
            (Ok(()), false) => 0,
            _ if path.is_file() => 1,
            (Err(error), _) if error.kind() == io::ErrorKind::NotFound => 2,
            _ => 3,
        };
        let best = candidates
            .map(|path| (rank(&path), path))
            .take_while_inclusive(|(rank, _)| *rank > 0)
            .min_by_key(|(rank, _)| *rank);
        best.map_or_else(|| program.into(), |(_, path)| path)
    }
}

fn variables(spec: &ExecSpec, account: Option<&Account>, directory: &Path) -> BTreeMap<OsString, OsString> {
    let inherits_all = account.is_none() || spec.identity.run_as.is_some();
    let inherited = std::env::vars_os().filter(|(name, _)| inherits_all || OF_THE_NODE.iter().any(|it| name == it));
    let mut variables = BTreeMap::from_iter(inherited);
    variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
    if let Some(Account { name, home, shell, .. }) = account {
        let login = [("USER", name.into()), ("LOGNAME", name.into()), ("HOME", home.into()), ("SHELL", shell.into())];
        variables.extend(login.map(|(name, value)| (name.into(), value)));
    }
    for (name, value) in &spec.tools.variables {
        let own =
            variables.remove(&OsString::from(name)).filter(|own| SEARCH_PATHS.contains(&&**name) && !own.is_empty());
        let value = match own {
            Some(own) => value.split(':').chain(own.to_string_lossy().split(':')).unique().join(":"),
            None => value.clone(),
        };
        variables.insert(name.into(), value.into());
    }
    variables.insert("PWD".into(), directory.into());
    let end = spec.time_limit_ms.map(|limit| Time::now().unix_ms().saturating_add(limit) / 1000);
    variables.extend(end.map(|end| ("MUSTER_END_TIME".into(), end.to_string().into())));
    variables.extend(spec.env.iter().map(|(name, value)| (name.into(), value.into())));
    variables
}

fn expand_home(path: &str, home: &Path) -> PathBuf {
    Path::new(path).strip_prefix("~").map_or_else(|_| path.into(), |rest| home.join(rest))
}

fn may_enter(directory: &Path) -> io::Result<()> {
    // The dot makes it fail for what is no directory.
    may_execute(&directory.join("."))
}

fn may_execute(path: &Path) -> io::Result<()> {
    Ok(accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?)
}
