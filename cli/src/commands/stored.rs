//! Commands whose program is stored with the run, so that the nodes need no copy of it.
//!
//! It travels among the run's tools, which no client is shown and which `muster rerun` finds again.

use muster_common::text;
use muster_proto::v1::RunSpec;

const LAUNCHER: [&str; 3] = ["sh", "-c", r#"eval "${MUSTER_START?}""#];

/// The lines of `sh` in `start` find `program` in `MUSTER_PROGRAM`, and `words` in `$0` and onwards.
pub fn install(spec: &mut RunSpec, start: String, program: String, words: Vec<String>) {
    let tools = &mut spec.tools.get_or_insert_default().variables;
    tools.extend([("MUSTER_START".into(), start), ("MUSTER_PROGRAM".into(), program)]);
    spec.command = LAUNCHER.map(String::from).into_iter().chain(words).collect();
}

/// Any run's command, as its owner typed it.
pub fn shown_command(spec: &RunSpec) -> String {
    text::quoted(words(spec).unwrap_or(&spec.command))
}

/// `None` unless its program is stored.
pub fn words(spec: &RunSpec) -> Option<&[String]> {
    spec.command.split_at_checked(LAUNCHER.len()).filter(|(start, _)| *start == LAUNCHER).map(|(_, words)| words)
}

/// As one word of `sh`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
