//! Commands whose program is stored with the run, so that the nodes need no copy of it.
//!
//! It travels among the run's tools, which no client is shown and which `muster rerun` finds again.

use muster_proto::v1::RunSpec;

/// The lines of `sh` in `start` find `program` in `MUSTER_PROGRAM`, and `words` in `$0` and onwards.
pub fn install(spec: &mut RunSpec, start: String, program: String, words: Vec<String>) {
    let tools = &mut spec.tools.get_or_insert_default().variables;
    tools.extend([("MUSTER_START".into(), start), ("MUSTER_PROGRAM".into(), program)]);
    spec.command = RunSpec::LAUNCHER.map(String::from).into_iter().chain(words).collect();
}

/// As one word of `sh`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
