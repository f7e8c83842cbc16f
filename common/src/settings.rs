//! One definition for each setting: a clap flag, which is also a `MUSTER_*` variable and a key of `--config`.
//! A flag beats a variable, which beats the file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Command, Parser};
use toml::Value;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Flag names, and the values that the file gives each.
type FileSettings = BTreeMap<String, Vec<String>>;

/// Prints help or the version, and exits, when asked to.
pub fn parse<T: Parser>(arguments: impl IntoIterator<Item = OsString>) -> anyhow::Result<T> {
    let arguments = Vec::from_iter(arguments);
    let matches = command::<T>().try_get_matches_from(&arguments).map_err(one_line)?;
    let Some(path) = matches.get_one::<PathBuf>("config") else {
        return T::from_arg_matches(&matches).map_err(one_line);
    };
    let with_file = || {
        let file = read_file(path)?;
        let command = command::<T>();
        if let Some(unknown) = file.keys().find(|key| !has_flag(&command, key)) {
            bail!("unknown key `{unknown}`; the keys are the flags that --help lists");
        }
        let command = each_flag(command, &|flag| match flag.get_long().and_then(|name| file.get(name)) {
            Some(values) => flag.default_values(values.clone()),
            None => flag,
        });
        T::from_arg_matches(&command.try_get_matches_from(&arguments).map_err(one_line)?).map_err(one_line)
    };
    with_file().with_context(|| format!("in the config file {}", path.display()))
}

pub fn command<T: Parser>() -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .help("A TOML file whose keys are these flags; each is also a variable MUSTER_<FLAG>")
        .help_heading("Options")
        .value_parser(clap::value_parser!(PathBuf))
        .global(true);
    each_flag(T::command().arg(config), &|flag| {
        let Some(name) = flag.get_long() else { return flag };
        let variable = format!("MUSTER_{}", name.to_uppercase().replace('-', "_"));
        let flag = match flag.get_action() {
            ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
            // So that `--cpus -1` is answered by the flag's own parser, which knows what is wrong with it.
            _ => flag.allow_negative_numbers(true).ignore_case(true),
        };
        match std::env::var_os(&variable) {
            Some(value) if !value.is_empty() => flag.env(variable).hide_env(true),
            _ => flag,
        }
    })
}

fn each_flag(command: Command, change: &impl Fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|subcommand| each_flag(subcommand, change))
}

fn has_flag(command: &Command, name: &str) -> bool {
    command.get_arguments().any(|flag| flag.get_long() == Some(name))
        || command.get_subcommands().any(|subcommand| has_flag(subcommand, name))
}

fn read_file(path: &Path) -> anyhow::Result<FileSettings> {
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow::anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let mut settings = FileSettings::new();
    for (key, value) in table {
        let values = match &value {
            Value::Array(items) => items.iter().map(scalar).collect(),
            Value::Table(pairs) => pairs.iter().map(|(name, item)| Some(format!("{name}={}", scalar(item)?))).collect(),
            single => scalar(single).map(|text| vec![text]),
        };
        let values = values.with_context(|| format!("`{key}` is nested; put quotes around a name that has dots"))?;
        let repeated = settings.insert(key.to_lowercase().replace('_', "-"), values).is_some();
        ensure!(!repeated, "`{key}` is set twice");
    }
    Ok(settings)
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(flag) => Some(flag.to_string()),
        Value::Datetime(when) => Some(when.to_string()),
        Value::Array(_) | Value::Table(_) => None,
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
