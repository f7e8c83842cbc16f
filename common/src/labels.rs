//! Node labels, and the selectors that requests put on them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Invalid, require, text};

pub type Labels = BTreeMap<String, String>;

const MAX_LABELS: usize = 256;

pub fn check(labels: &Labels) -> Result<(), Invalid> {
    require!(labels.len() <= MAX_LABELS, "there can be at most {MAX_LABELS} labels");
    for (key, value) in labels {
        text::check_name("a label's key", key)?;
        if !value.is_empty() {
            text::check_name("a label's value", value)?;
        }
    }
    Ok(())
}

pub fn heap_bytes(labels: &Labels) -> usize {
    labels.iter().map(|(key, value)| 2 * size_of::<String>() + key.len() + value.len()).sum()
}

/// Matches the nodes that meet all of its terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub key: String,
    /// A negated term also matches a node that lacks the key.
    pub negated: bool,
    pub values: BTreeSet<String>,
}

impl Selector {
    pub fn parse(terms: &Labels) -> Result<Self, Invalid> {
        require!(terms.len() <= MAX_LABELS, "a selector can have at most {MAX_LABELS} terms");
        terms.iter().map(|(key, expression)| Term::parse(key, expression)).collect::<Result<_, _>>().map(Self)
    }

    /// For terms that were checked when they came in.
    pub fn read(terms: &Labels) -> Self {
        Self(terms.iter().map(|(key, expression)| Term::read(key, expression).0).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|term| term.matches(labels))
    }
}

impl Term {
    pub fn equal(key: String, value: String) -> Self {
        Self { key, negated: false, values: [value].into() }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.get(&self.key).is_some_and(|value| self.values.contains(value)) != self.negated
    }

    /// Reads `v`, `!v`, `in(a,b)` or `!in(a,b)`.
    pub fn parse(key: &str, expression: &str) -> Result<Self, Invalid> {
        text::check_name("a label's key", key)?;
        let whole = expression.trim();
        require!(
            !key.ends_with('!') && !whole.starts_with('='),
            "a selector has no != or ==: write {0}=!v or {0}=v",
            key.trim_end_matches('!')
        );
        let (term, is_list) = Self::read(key, expression);
        let is_plain = |value: &String| !(value.contains(['(', ')', ',', '!']) || (is_list && value.is_empty()));
        require!(
            term.values.iter().all(is_plain),
            "the selector {key}={} is malformed: write v, !v, in(a,b) or !in(a,b)",
            text::printable(expression)
        );
        Ok(term)
    }

    /// Also returns whether the values came as a list.
    fn read(key: &str, expression: &str) -> (Self, bool) {
        let whole = expression.trim();
        let body = whole.strip_prefix('!').unwrap_or(whole).trim_start();
        let call = body.strip_suffix(')').and_then(|call| call.split_once('('));
        let (values, is_list) = match call {
            Some((word, list)) if word.trim_end().eq_ignore_ascii_case("in") => {
                (list.split(',').map(|value| value.trim().to_owned()).collect(), true)
            }
            _ => ([body.to_owned()].into(), false),
        };
        (Self { key: key.to_owned(), negated: whole.starts_with('!'), values }, is_list)
    }

    pub fn expression(&self) -> String {
        let not = if self.negated { "!" } else { "" };
        let values = Vec::from_iter(self.values.iter().map(String::as_str)).join(",");
        if self.values.len() == 1 { format!("{not}{values}") } else { format!("{not}in({values})") }
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let terms: Vec<_> = self.0.iter().map(|term| format!("{}={}", term.key, term.expression())).collect();
        f.write_str(&terms.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_four_forms_select_as_in_ray() {
        let zones = [Labels::from([("zone".into(), "a".into())]), Labels::from([("zone".into(), "c".into())])];
        for (expression, in_a, in_c, unlabelled) in [
            ("a", true, false, false),
            ("!a", false, true, true),
            ("IN(a, b)", true, false, false),
            ("!in(a,b)", false, true, true),
        ] {
            let selector = Selector(vec![Term::parse("zone", expression).unwrap()]);
            let matched = (selector.matches(&zones[0]), selector.matches(&zones[1]), selector.matches(&Labels::new()));
            assert_eq!(matched, (in_a, in_c, unlabelled), "{expression}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for expression in ["in(a", "in()", "in(a,,b)", "a,b", "!!a", "not(a)", "in(a)b"] {
            assert!(Term::parse("zone", expression).is_err(), "{expression}");
        }
    }
}
