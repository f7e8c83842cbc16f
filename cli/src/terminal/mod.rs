//! Printing. All text passes through here, so none of it can act on the terminal.

mod table;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use muster_common::{Time, text};

pub use self::table::Table;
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
    Table::new(headings).print(rows)
}

/// Each text beside its name. None is cut or wrapped, since it may be a link or a command to copy.
pub fn pairs(rows: impl IntoIterator<Item = (impl Display, String)>) -> io::Result<()> {
    let rows = Vec::from_iter(rows.into_iter().map(|(name, text)| (text::printable(&name.to_string()), text)));
    let width = rows.iter().map(|(name, _)| console::measure_text_width(name)).max().unwrap_or(0);
    rows.iter().try_for_each(|(name, text)| {
        let text = text::printable(text);
        let text = if name == "state" { coloured(&text) } else { text };
        let line = format!("{}  {text}", console::pad_str(name, width, console::Alignment::Left, None));
        writeln!(stdio::stdout(), "{}", line.trim_end())
    })
}

/// By its first word. It stays plain unless stdout is a terminal, and `NO_COLOR` is not set.
fn coloured(state: &str) -> String {
    let styled = console::style(state);
    match &*state.split([' ', ':']).next().unwrap_or_default().to_lowercase() {
        "succeeded" | "alive" | "leader" | "sound" | "ok" => styled.green(),
        "running" => styled.cyan(),
        "pending" | "held" | "out" | "draining" | "drained" | "learner" | "warning" => styled.yellow(),
        "failed" | "lost" | "expired" | "dead" | "unreachable" => styled.red(),
        "cancelled" => styled.dim(),
        _ => styled,
    }
    .to_string()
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
