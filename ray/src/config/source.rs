//! Where Ray's settings come from: the JSON of `_system_config` beats the variable `RAY_<name>`, which beats the default.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Map, Value};

/// A process's environment.
pub type Variables = HashMap<String, String>;

pub(super) struct Source<'a> {
    json: Map<String, Value>,
    variables: &'a Variables,
}

impl<'a> Source<'a> {
    pub fn new(json: &str, variables: &'a Variables) -> anyhow::Result<Self> {
        let parsed = if json.is_empty() { Ok(Map::new()) } else { serde_json::from_str(json) };
        Ok(Self { json: parsed.context("--config_list is not a JSON object")?, variables })
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let text = match self.json.get(name) {
            Some(Value::String(text)) => Some(text.clone()),
            Some(other) => Some(other.to_string()),
            None => self.variables.get(&format!("RAY_{name}")).cloned(),
        };
        text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn word(&self, name: &str) -> Option<String> {
        self.text(name).map(|text| text.to_lowercase())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(Into::into)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.word(name).map_or(default, |word| word == "1" || word == "true")
    }

    /// `None` for a negative number, which to Ray means "no limit".
    pub fn number(&self, name: &str, default: u64) -> anyhow::Result<Option<u64>> {
        let Some(text) = self.text(name) else { return Ok(Some(default)) };
        let number = text.parse::<f64>().ok().filter(|number| !number.is_nan());
        let number = number.with_context(|| format!("Ray's setting {name} must be a number, not {text:?}"))?;
        Ok((number >= 0.0).then_some(number as u64))
    }

    /// At most 2³², so that sums and products of these do not overflow.
    pub fn count(&self, name: &str, default: u32) -> anyhow::Result<usize> {
        Ok(self.number(name, default.into())?.unwrap_or(u64::MAX).min(u32::MAX.into()) as usize)
    }

    pub fn millis(&self, name: &str, default: u32) -> anyhow::Result<Duration> {
        Ok(Duration::from_millis(self.count(name, default)? as u64))
    }

    pub fn period(&self, name: &str, default: u32) -> anyhow::Result<Duration> {
        Ok(self.millis(name, default)?.max(Duration::from_millis(1)))
    }
}
