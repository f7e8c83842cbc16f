//! `muster ray`.

use std::path::PathBuf;

use muster_ray::RAY_VERSION;
use muster_ray::install::Installation;

use crate::terminal::line;

/// Put Muster's GCS in the place of Ray's gcs_server, or take it out again
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster ray install\n  muster ray status --python .venv/bin/python")]
pub struct Ray {
    #[command(subcommand)]
    action: Action,

    /// The Python that has Ray [default: the one that Muster was installed with, or python3]
    #[arg(long, global = true, value_name = "PATH")]
    python: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Swap Muster's GCS in, keeping the original beside it
    Install,
    /// Put the original back
    Uninstall,
    /// Say which of the two is in place
    Status,
}

impl Ray {
    pub fn run(self) -> anyhow::Result<()> {
        let beside = Some(std::env::current_exe()?.with_file_name("python3")).filter(|python| python.exists());
        let ray = Installation::of(&self.python.or(beside).unwrap_or_else(|| "python3".into()))?;
        let outcome = match self.action {
            Action::Install => {
                ray.install(&super::gcs_binary()?)?;
                "now starts Muster's GCS; `muster ray uninstall` undoes this"
            }
            Action::Uninstall if ray.uninstall()? => "starts its own gcs_server again",
            Action::Status if ray.has_muster()? => "starts Muster's GCS",
            Action::Uninstall | Action::Status => "starts its own gcs_server",
        };
        line(format_args!("Ray {} {outcome}.", ray.version))?;
        if ray.version != RAY_VERSION {
            line(format_args!("Muster's GCS speaks only Ray {RAY_VERSION}."))?;
        }
        Ok(line(ray.server.display())?)
    }
}
