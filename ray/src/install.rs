//! Putting Muster's `gcs` in the place of an installed Ray's `gcs_server`, and taking it out again.
//!
//! Files are only ever linked and renamed. uv and conda hard-link `gcs_server` into other environments and into their
//! caches, so writing to it in place would change those too.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::Release;

const SERVER: &str = "core/src/ray/gcs/gcs_server";
/// How many steps up from the server Ray's package is.
const DEPTH: usize = 5;

/// Any release of Muster's binary holds this text, and stock's does not.
const MARK: &str = "Muster's GCS for Ray";

const FIND_RAY: &str = "import importlib.util as u; s = u.find_spec('ray'); print(s.origin if s and s.origin else '')";

pub(crate) fn signature() -> String {
    format!("{}, version {}", std::hint::black_box(MARK), env!("CARGO_PKG_VERSION"))
}

/// What an installed Ray says that it is.
pub(crate) struct Package {
    pub version: String,
    pub commit: Option<String>,
}

impl Package {
    /// The one that `server` is part of. It is read without importing Ray, which is slow and has effects.
    pub fn around(server: &Path) -> Option<Self> {
        let source = fs::read_to_string(server.ancestors().nth(DEPTH)?.join("_version.py")).ok()?;
        let value_of = |name: &str| {
            let value = source.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" = "))?;
            Some(value.trim().trim_matches(['"', '\'']).to_owned())
        };
        Some(Self { version: value_of("version")?, commit: value_of("commit") })
    }
}

pub struct Installation {
    pub version: String,
    pub server: PathBuf,
}

impl Installation {
    pub fn of(python: &Path) -> anyhow::Result<Self> {
        let shown = python.display();
        let found = Command::new(python)
            .args(["-c", FIND_RAY])
            .output()
            .with_context(|| format!("cannot run {shown} (see --python)"))?;
        let package = Path::new(String::from_utf8_lossy(&found.stdout).trim()).parent().map(Path::to_owned);
        let package = package.with_context(|| {
            format!("{shown} has no Ray: run `pip install ray=={}`, or pass --python", Release::NEWEST)
        })?;
        let server = package.join(SERVER);
        ensure!(server.is_file(), "{} is missing: install Ray again", server.display());
        let version =
            Package::around(&server).map_or_else(|| "of an unknown version".into(), |package| package.version);
        Ok(Self { version, server })
    }

    pub fn has_muster(&self) -> anyhow::Result<bool> {
        is_muster(&self.server)
    }

    /// Can be repeated, which is how Muster is upgraded. A running GCS is not disturbed.
    pub fn install(&self, gcs: &Path) -> anyhow::Result<()> {
        self.version.parse::<Release>()?;
        ensure!(is_muster(gcs)?, "{} is not Muster's gcs", gcs.display());
        let was_stock = !self.has_muster()?;
        let swap = || {
            if was_stock {
                self.replace(&self.original(), |draft| {
                    fs::hard_link(&self.server, draft).or_else(|_| fs::copy(&self.server, draft).map(drop))
                })?;
            }
            self.replace(&self.server, |draft| fs::copy(gcs, draft).and_then(|_| fs::File::open(draft)?.sync_all()))
        };
        swap().with_context(|| format!("cannot replace {}", self.server.display()))
    }

    /// Returns whether Muster's GCS was there.
    pub fn uninstall(&self) -> anyhow::Result<bool> {
        if !self.has_muster()? {
            // Ray has been installed again since, and an original that is left is out of date.
            let _ = fs::remove_file(self.original());
            return Ok(false);
        }
        let original = self.original();
        ensure!(
            original.exists(),
            "{} is gone: run `pip install --force-reinstall --no-deps ray=={}`",
            original.display(),
            self.version
        );
        fs::rename(original, &self.server).with_context(|| format!("cannot restore {}", self.server.display()))?;
        Ok(true)
    }

    /// Ray's own server, whether or not Muster's is in its place.
    pub fn stock(&self) -> anyhow::Result<PathBuf> {
        Ok(if self.has_muster()? { self.original() } else { self.server.clone() })
    }

    /// The allocator that Ray's launcher preloads.
    pub fn jemalloc(&self) -> PathBuf {
        self.server.ancestors().nth(DEPTH).unwrap_or(&self.server).join("core/libjemalloc.so")
    }

    fn original(&self) -> PathBuf {
        self.server.with_extension("stock")
    }

    fn replace(&self, target: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> std::io::Result<()> {
        let draft = self.server.with_extension(format!("{}.tmp", std::process::id()));
        let replaced = make(&draft).and_then(|()| fs::rename(&draft, target));
        // Renaming one link of a file onto another leaves both.
        let _ = fs::remove_file(draft);
        replaced
    }
}

pub(crate) fn is_muster(binary: &Path) -> anyhow::Result<bool> {
    let bytes = fs::read(binary).with_context(|| format!("cannot read {}", binary.display()))?;
    Ok(memchr::memmem::find(&bytes, MARK.as_bytes()).is_some())
}
