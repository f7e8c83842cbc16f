//! Writes docs/commands.md from the programs' own definitions. `UPDATE_DOCS=1 cargo test reference` rewrites it.

use std::fmt::Write;

use clap::{Arg, Command};
use muster_common::settings;

use super::Flags;
use crate::{gcs, raylet};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/commands.md");
const HEAD: &str = "\
# Commands

This page is generated from the programs, and `--help` says the same. Most flags can also be set by a variable or in a
file: see [configuration](configuration.md).
";

#[test]
fn the_reference_is_current() {
    let muster = settings::command::<Flags>();
    let run = muster.find_subcommand("run").expect("it is a command");
    let mut page = HEAD.to_owned();
    page += "\n## Flags of every `muster` command\n";
    flags(&mut page, muster.get_arguments());
    for command in muster.get_subcommands() {
        section(&mut page, &format!("muster {}", command.get_name()), command, ("muster run", run));
    }
    for daemon in [settings::command::<gcs::Flags>(), settings::command::<raylet::Flags>()] {
        section(&mut page, daemon.get_name(), &daemon, ("muster", &muster));
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PATH, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PATH).unwrap() == page, "run `UPDATE_DOCS=1 cargo test --workspace reference`");
}

/// Flags that it shares with the `model` are only named.
fn section(page: &mut String, name: &str, command: &Command, model: (&str, &Command)) {
    let level = if name.matches(' ').count() > 1 { "###" } else { "##" };
    writeln!(page, "\n{level} {name}\n\n{}.", command.get_about().unwrap_or_default()).unwrap();
    let is_shared = |flag: &&Arg| {
        let is_alike = |other: &Arg| (other.get_long(), other.get_help()) == (flag.get_long(), flag.get_help());
        name != model.0 && !flag.is_positional() && flag.get_id() != "json" && model.1.get_arguments().any(is_alike)
    };
    let (shared, own): (Vec<_>, Vec<_>) = command.get_arguments().filter(|it| !it.is_hide_set()).partition(is_shared);
    flags(page, own.into_iter());
    if !shared.is_empty() {
        let names = Vec::from_iter(shared.iter().filter_map(|flag| Some(format!("`--{}`", flag.get_long()?))));
        writeln!(page, "\n{}", textwrap::fill(&format!("As for `{}`: {}.", model.0, names.join(", ")), wrapping()))
            .unwrap();
    }
    if let Some(help) = command.get_after_help().filter(|help| !page.contains(&help.to_string())) {
        writeln!(page, "\n```text\n{help}\n```").unwrap();
    }
    for subcommand in command.get_subcommands() {
        section(page, &format!("{name} {}", subcommand.get_name()), subcommand, model);
    }
}

fn wrapping() -> textwrap::Options<'static> {
    textwrap::Options::new(120).word_splitter(textwrap::WordSplitter::NoHyphenation)
}

fn flags<'a>(page: &mut String, flags: impl Iterator<Item = &'a Arg>) {
    let rows = String::from_iter(flags.map(|flag| format!("| `{}` | {} |\n", spelling(flag), meaning(flag))));
    if !rows.is_empty() {
        write!(page, "\n| Argument | Meaning |\n|---|---|\n{rows}").unwrap();
    }
}

fn spelling(flag: &Arg) -> String {
    let value = flag.get_value_names().and_then(<[_]>::first).filter(|_| flag.get_action().takes_values());
    let words = [
        flag.get_short().map(|short| format!("-{short},")),
        flag.get_long().map(|long| format!("--{long}")),
        value.map(ToString::to_string),
    ];
    Vec::from_iter(words.into_iter().flatten()).join(" ").replace('|', "\\|")
}

fn meaning(flag: &Arg) -> String {
    let mut text = flag.get_help().map(ToString::to_string).unwrap_or_default();
    if flag.get_action().takes_values() {
        let choices = Vec::from_iter(flag.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        if !choices.is_empty() {
            write!(text, " [one of: {}]", choices.join(", ")).unwrap();
        }
        if let Some(default) = flag.get_default_values().first().filter(|default| !default.is_empty()) {
            write!(text, " [default: {}]", default.display()).unwrap();
        }
    }
    text.trim().replace('|', "\\|")
}
