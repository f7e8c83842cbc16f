//! How `muster.v1` reads in JSON and in tables.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Serialize, Serializer};

use crate::v1;

/// An enum whose values users know by a word: `STRATEGY_STRICT_PACK` is `strict-pack`.
pub trait Word: TryFrom<i32> + Default {
    fn word(self) -> String;
}

macro_rules! words {
    ($($kind:ident $prefix:literal),*) => {$(
        impl Word for v1::$kind {
            fn word(self) -> String {
                self.as_str_name().trim_start_matches($prefix).to_lowercase().replace('_', "-")
            }
        }
    )*};
}

words!(
    NodeKind "NODE_KIND_", NodeState "NODE_STATE_", DeathCause "DEATH_CAUSE_", RunState "RUN_STATE_",
    Strategy "STRATEGY_", Verdict "VERDICT_", ReportingMode "REPORTING_MODE_"
);

pub(crate) fn word<E: Word, S: Serializer>(number: &i32, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&E::try_from(*number).unwrap_or_default().word())
}

pub(crate) fn text<S: Serializer>(bytes: &Bytes, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&String::from_utf8_lossy(bytes))
}

/// Resources, for JSON that is put together by hand.
#[derive(Serialize)]
pub struct Quantities<'a>(#[serde(serialize_with = "quantities")] pub &'a BTreeMap<String, f64>);

/// Whole quantities read `2`, not `2.0`.
pub(crate) fn quantities<S: Serializer>(map: &BTreeMap<String, f64>, out: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Number {
        Whole(i64),
        Fractional(f64),
    }
    let number = |value: f64| match value as i64 {
        whole if whole as f64 == value => Number::Whole(whole),
        _ => Number::Fractional(value),
    };
    out.collect_map(map.iter().map(|(name, value)| (name, number(*value))))
}
