//! One definition for each setting: a clap flag, which is also a `MUSTER_*` variable and a key of `--config`.
//! A flag beats a variable, which beats the file.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Command, Parser};
use toml::de::{DeTable, DeValue};

use crate::{Addresses, files};

/// The help heading of flags that pick what a command acts on. Only the command line sets them, since a variable that
/// was meant for something else, as `MUSTER_TASK` is inside a task, would silently change the answer.
pub const SELECTORS: &str = "Selectors";

/// Likewise, of flags that change one run. A setting that is meant for new runs must not change an old one.
pub const CHANGES: &str = "Changes";

/// Likewise, of flags that change what a script reads from stdout.
pub const OUTPUT: &str = "Output";

/// A hidden flag that starts so takes the file's values of the flag that follows, which then adds to them.
const FROM_FILE: &str = "configured-";

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Flag names, and the values that the file gives each.
type FileSettings = BTreeMap<String, Vec<String>>;

/// Prints help or the version, and exits, when asked to.
///
/// Subcommands may share a file, each taking the keys that it knows, except for `daemons`: like the programs that they
/// stand for, they refuse a key that they would ignore. All others read `~/.muster/config.toml` unless given a file.
pub fn parse<T: Parser>(arguments: impl IntoIterator<Item = OsString>, daemons: &[&str]) -> anyhow::Result<T> {
    let arguments = Vec::from_iter(arguments);
    let matches = command::<T>().try_get_matches_from(&arguments).map_err(one_line)?;
    let is_client = matches.subcommand_name().is_some_and(|name| !daemons.contains(&name));
    let default = Some(files::home().join("config.toml")).filter(|path| is_client && path.exists());
    let Some(path) = matches.get_one::<PathBuf>("config").or(default.as_ref()) else {
        return T::from_arg_matches(&matches).map_err(one_line);
    };
    let with_file = || {
        let file = read_file(path)?;
        let command = command::<T>();
        let daemon = matches.subcommand_name().filter(|name| daemons.contains(name));
        let known = match daemon.and_then(|name| command.find_subcommand(name)) {
            Some(daemon) => command.get_arguments().chain(daemon.get_arguments()).collect(),
            None => all_flags(&command),
        };
        if let Some(unknown) = file.keys().find(|key| !known.iter().any(|flag| flag.get_long() == Some(key))) {
            bail!("unknown key `{unknown}`; the keys are the flags that --help lists");
        }
        let command = each_setting(command, &|flag, name| match file.get(name.trim_start_matches(FROM_FILE)) {
            Some(values) if flag.get_value_parser().type_id() == TypeId::of::<Addresses>() => {
                flag.default_value(values.join(","))
            }
            Some(values) => flag.default_values(values.clone()),
            None => flag,
        });
        T::from_arg_matches(&command.try_get_matches_from(&arguments).map_err(one_line)?).map_err(one_line)
    };
    with_file().with_context(|| format!("in the config file {}", path.display()))
}

/// Whether these flags would be taken, whatever a config file says.
pub fn check<'a, T: Parser>(arguments: impl IntoIterator<Item = &'a str>) -> anyhow::Result<()> {
    command::<T>().try_get_matches_from(arguments).map(drop).map_err(one_line)
}

pub fn command<T: Parser>() -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .help("A TOML file whose keys are these flags; each is also a variable MUSTER_<FLAG>")
        .help_heading(None)
        .value_parser(clap::value_parser!(PathBuf))
        .global(true);
    let command = each_flag(T::command().arg(config), &|flag| match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ if flag.get_value_parser().type_id() == TypeId::of::<PathBuf>() => {
            flag.value_parser(PathBufValueParser::new().map(files::expand_home))
        }
        _ if flag.is_positional() => flag,
        // So that `--cpus -1` is answered by the flag's own parser, which knows what is wrong with it.
        _ => flag.allow_negative_numbers(true).ignore_case(true),
    });
    each_setting(command, &|flag, name| {
        let variable = format!("MUSTER_{}", name.to_uppercase().replace('-', "_"));
        match std::env::var_os(&variable) {
            // There it says what the command was granted, which is no reason for its own runs to ask for as much.
            _ if name == "cpus" && std::env::var_os("MUSTER_RUN_ID").is_some() => flag,
            Some(value) if !value.is_empty() => flag.env(variable).hide_env(true),
            _ => flag,
        }
    })
}

fn each_flag(command: Command, change: &impl Fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|subcommand| each_flag(subcommand, change))
}

/// The flags that a variable or a key can set. Where a switch shares its name with a flag that takes a value, as
/// `muster status --memory` does with `muster run --memory 4G`, the name is the latter's.
fn each_setting(command: Command, change: &impl Fn(Arg, &str) -> Arg) -> Command {
    let valued = all_flags(&command).into_iter().filter(|flag| flag.get_action().takes_values());
    let valued = BTreeSet::from_iter(valued.filter_map(|flag| flag.get_long().map(str::to_owned)));
    each_flag(command, &|flag| match flag.get_long().map(str::to_owned) {
        _ if matches!(flag.get_help_heading(), Some(SELECTORS | CHANGES | OUTPUT)) => flag,
        Some(name) if flag.get_action().takes_values() || !valued.contains(&name) => change(flag, &name),
        _ => flag,
    })
}

fn all_flags(command: &Command) -> Vec<&Arg> {
    command.get_arguments().chain(command.get_subcommands().flat_map(all_flags)).collect()
}

fn read_file(path: &Path) -> anyhow::Result<FileSettings> {
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    let table = DeTable::parse(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow::anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let mut settings = FileSettings::new();
    for (key, value) in table.get_ref() {
        let key = key.get_ref();
        let values = match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| scalar(item.get_ref())).collect(),
            DeValue::Table(pairs) => pairs.iter().map(|(name, item)| pair(name.get_ref(), item.get_ref())).collect(),
            single => scalar(single).map(|text| vec![text]),
        };
        let values = values.with_context(|| format!("`{key}` is nested; put quotes around a name that has dots"))?;
        let repeated = settings.insert(key.to_lowercase().replace('_', "-"), values).is_some();
        ensure!(!repeated, "`{key}` is set twice");
    }
    Ok(settings)
}

/// Its value is a user's text, so the label `python = 3.10` is not `3.1`.
fn pair(name: &str, value: &DeValue) -> Option<String> {
    let as_typed = value.as_float().map(|number| number.as_str().to_owned());
    Some(format!("{name}={}", as_typed.or_else(|| scalar(value))?))
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) if number.radix() == 10 => Some(number.as_str().into()),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string()),
        DeValue::Float(number) => number.as_str().parse::<f64>().ok().map(|it| it.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(when) => Some(when.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

/// Keeps clap's cause and its tip, without the usage text.
fn one_line(error: clap::Error) -> anyhow::Error {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let words = Vec::from_iter(lines.flat_map(str::split_whitespace).skip(1)).join(" ");
    anyhow::anyhow!("{} (see --help)", words.replace(" tip:", ";"))
}
