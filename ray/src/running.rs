//! The GCSs that Ray has started for this user on this machine, whether stock's or Muster's.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use muster_common::rpc::{Dialer, LARGEST_MESSAGE, Plaintext};
use muster_common::tls::Tls;
use muster_common::{Address, Token};

use crate::config::Auth;
use crate::install::{Package, is_muster};
use crate::launch::Launch;

/// It may have ended since it was found.
pub struct RunningGcs {
    pub pid: i32,
    pub address: Address,
    pub is_muster: bool,
    pub(crate) arguments: Vec<OsString>,
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) launch: Launch,
}

/// Where a GCS keeps the cluster's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Memory,
    /// RocksDB's, or Muster's own format.
    Directory,
    Redis,
}

impl RunningGcs {
    pub fn all() -> Vec<Self> {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.filter_map(|entry| Self::of(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// Another user's is not trusted with what `muster` would send it.
    fn of(pid: i32) -> Option<Self> {
        let arguments = strings_in(&file_of(pid, "cmdline"))?;
        let is_gcs = Path::new(arguments.first()?).file_name()? == "gcs_server";
        if !is_gcs || fs::metadata(file_of(pid, "")).ok()?.uid() != rustix::process::geteuid().as_raw() {
            return None;
        }
        let split = |variable: OsString| {
            let (name, value) = variable.as_bytes().split_at(memchr::memchr(b'=', variable.as_bytes())?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        };
        let environment = Vec::from_iter(strings_in(&file_of(pid, "environ"))?.into_iter().filter_map(split));
        let launch = Launch::recognise(&arguments, environment.clone())?;
        let port = match launch.port().ok()? {
            0 => fs::read_to_string(launch.port_file()?).ok()?.trim().parse().ok()?,
            port => port,
        };
        let address = Address::new(launch.loopback_host().unwrap_or("127.0.0.1"), port).ok()?;
        let is_muster = is_muster(&file_of(pid, "exe")).ok()?;
        Some(Self { pid, address, is_muster, arguments, environment, launch })
    }

    /// What Ray started, which may have been replaced since.
    pub fn program(&self) -> &Path {
        &self.launch.program
    }

    /// What it really runs.
    pub(crate) fn executable(&self) -> PathBuf {
        file_of(self.pid, "exe")
    }

    pub(crate) fn working_directory(&self) -> PathBuf {
        file_of(self.pid, "cwd")
    }

    /// Whether its parent is `ray start --block`, which stops the whole head unless it ends by SIGTERM.
    pub fn is_watched(&self) -> bool {
        let parents_arguments = || {
            let status = fs::read_to_string(file_of(self.pid, "status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
            strings_in(&file_of(parent, "cmdline"))
        };
        parents_arguments().is_some_and(|arguments| arguments.iter().any(|argument| argument == "--block"))
    }

    /// Whether a restart would run the same file.
    pub fn is_current(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        identity(&self.executable()) == identity(self.program())
    }

    /// Fails if Ray itself has been upgraded since the cluster started. Its raylets could not work with that Ray's GCS.
    pub fn check_ray_is_unchanged(&self) -> anyhow::Result<()> {
        let Some(installed) = Package::around(self.program()).filter(|it| self.launch.predates(it)) else {
            return Ok(());
        };
        let running = self.launch.release().map_or("another Ray".into(), |release| format!("Ray {release}"));
        bail!(
            "the cluster runs {running}, but Ray {} has been installed since, and a cluster cannot mix the two: \
             restart Ray on every node",
            installed.version
        )
    }

    pub fn storage(&self) -> anyhow::Result<Storage> {
        let has_directory = self.launch.config()?.embedded_store.is_some() || self.is_member();
        Ok(match self.launch.flag("redis_address") {
            Some(_) => Storage::Redis,
            None if has_directory => Storage::Directory,
            None => Storage::Memory,
        })
    }

    pub(crate) fn is_member(&self) -> bool {
        self.launch.variables.contains_key("MUSTER_MEMBERS")
    }

    /// With the token and the certificates that it was itself started with.
    pub fn dialer(&self) -> anyhow::Result<Dialer> {
        let config = self.launch.config()?;
        let token = match (config.auth.token(&self.launch.variables)?, &config.auth) {
            (None, Auth::Kubernetes(kubernetes)) => Token::from_file(&kubernetes.own_token)?,
            (token, _) => token,
        };
        let tls = config.tls.map(Tls::from_files).transpose().context("cannot use Ray's certificates")?;
        Ok(Dialer { token, tls, plaintext: Plaintext::OnLoopback, reply_limit: LARGEST_MESSAGE, ..Dialer::default() })
    }
}

fn file_of(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

fn strings_in(file: &Path) -> Option<Vec<OsString>> {
    let bytes = fs::read(file).ok()?;
    Some(bytes.strip_suffix(&[0])?.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).into()).collect())
}
