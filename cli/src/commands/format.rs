//! `--json`.

use std::fmt::Display;
use std::io;

use muster_common::settings::OUTPUT;
use serde::Serialize;

use crate::terminal;

/// For commands that list.
#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

/// For commands that act. Unlike a listing's flag it is no setting, since scripts read the ids and tokens they print.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Receipt {
    /// Print JSON
    #[arg(long, global = true, help_heading = OUTPUT)]
    pub json: bool,
}

impl Receipt {
    pub fn print(self, record: &impl Serialize, sentence: impl Display) -> io::Result<()> {
        self.say(sentence)?;
        self.conclude(record)
    }

    /// What JSON leaves out.
    pub fn say(self, sentence: impl Display) -> io::Result<()> {
        if self.json { Ok(()) } else { terminal::line(sentence) }
    }

    /// What only JSON has.
    pub fn conclude(self, record: &impl Serialize) -> io::Result<()> {
        if self.json { terminal::json(record) } else { Ok(()) }
    }
}
