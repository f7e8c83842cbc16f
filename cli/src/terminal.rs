//! Printing. All text passes through here, so none of it can act on the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use muster_common::{Time, text};

use crate::stdio;

pub fn line(line: impl Display) -> io::Result<()> {
    writeln!(stdio::stdout(), "{}", text::printable(&line.to_string()))
}

/// On stderr, where it does not mix with a result.
pub fn note(line: impl Display) {
    let _ = writeln!(stdio::stderr(), "{}", text::printable(&line.to_string()));
}

pub fn json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(stdio::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    aligned(std::iter::once(headings.map(str::to_owned)).chain(rows))
}

/// Each text beside its name.
pub fn pairs(rows: impl IntoIterator<Item = (impl Display, String)>) -> io::Result<()> {
    aligned(rows.into_iter().map(|(name, text)| [name.to_string(), text]))
}

fn aligned<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows.map(|row| row.map(|cell| text::printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    writeln!(stdio::stdout(), "{}", table.trim_fmt())
}

/// A table that is printed a part at a time. Its columns widen when they must.
pub struct LongTable<const N: usize> {
    headings: Option<[String; N]>,
    widths: [usize; N],
}

impl<const N: usize> LongTable<N> {
    pub fn new(headings: [&str; N]) -> Self {
        Self { headings: Some(headings.map(Into::into)), widths: [0; N] }
    }

    pub fn print(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
        let rows = self.headings.take().into_iter().chain(rows);
        let rows = Vec::from_iter(rows.map(|row| row.map(|cell| text::printable(&cell))));
        for (column, width) in self.widths.iter_mut().enumerate() {
            *width = rows.iter().map(|row| row[column].chars().count()).fold(*width, usize::max);
        }
        let mut out = io::BufWriter::new(stdio::stdout());
        for row in rows {
            let line = String::from_iter(row.iter().zip(self.widths).map(|(cell, width)| format!("{cell:width$}  ")));
            writeln!(out, "{}", line.trim_end())?;
        }
        out.flush()
    }
}

pub fn ago(unix_ms: u64) -> String {
    text::span(Duration::from_secs((Time::now() - Time::from_unix_ms(unix_ms)).as_secs().max(1)))
}

pub fn timestamp(unix_ms: u64) -> String {
    const LAST_OF_YEAR_9999: u64 = 253_402_300_799_999;
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_OF_YEAR_9999)))
        .to_string()
}

pub fn short(id: &str) -> &str {
    text::clipped(id, 8)
}

pub fn shortened(whole: String, width: usize) -> String {
    if whole.len() > width { format!("{}…", text::clipped(&whole, width)) } else { whole }
}
