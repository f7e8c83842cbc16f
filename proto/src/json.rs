//! How `muster.v1` reads in JSON and in tables.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Serialize, Serializer};

/// An enum whose values users know by a word: `STRATEGY_STRICT_PACK` is `strict-pack`.
pub trait Word: TryFrom<i32> + Default {
    fn word(self) -> String;
}

include!(concat!(env!("OUT_DIR"), "/words.rs"));

fn word_of(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', "-")
}

/// A field of type `T` that is plain, `optional` or `repeated`.
pub(crate) trait Field<T> {
    fn write<S: Serializer>(&self, out: S, form: impl Fn(&T) -> String) -> Result<S::Ok, S::Error>;
}

impl<T> Field<T> for T {
    fn write<S: Serializer>(&self, out: S, form: impl Fn(&T) -> String) -> Result<S::Ok, S::Error> {
        form(self).serialize(out)
    }
}

impl<T> Field<T> for Option<T> {
    fn write<S: Serializer>(&self, out: S, form: impl Fn(&T) -> String) -> Result<S::Ok, S::Error> {
        self.as_ref().map(form).serialize(out)
    }
}

impl<T> Field<T> for Vec<T> {
    fn write<S: Serializer>(&self, out: S, form: impl Fn(&T) -> String) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter().map(form))
    }
}

pub(crate) fn word<E: Word, F: Field<i32>, S: Serializer>(field: &F, out: S) -> Result<S::Ok, S::Error> {
    field.write(out, |number| E::try_from(*number).unwrap_or_default().word())
}

pub(crate) fn text<S: Serializer>(field: &impl Field<Bytes>, out: S) -> Result<S::Ok, S::Error> {
    field.write(out, |bytes| String::from_utf8_lossy(bytes).into_owned())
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
