//! Sets of named quantities.

use std::collections::BTreeMap;

use crate::{Invalid, Quantity, require, text};

pub const CPU: &str = "CPU";
pub const GPU: &str = "GPU";
pub const MEMORY: &str = "memory";

const MAX_KINDS: usize = 256;

/// Sorted by name, with no zeros: a resource that is absent and one that is used up are the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources(Vec<(String, Quantity)>);

impl Resources {
    pub const NONE: Self = Self(Vec::new());

    /// Checks what a user or a peer sent.
    pub fn parse(map: BTreeMap<String, f64>) -> Result<Self, Invalid> {
        require!(map.len() <= MAX_KINDS, "there can be at most {MAX_KINDS} kinds of resource");
        let mut resources = Vec::with_capacity(map.len());
        for (name, value) in map {
            text::check_name("a resource's name", &name)?;
            let quantity = Quantity::new(value).map_err(|cause| Invalid(format!("{name}: {cause}")))?;
            if quantity > Quantity::ZERO {
                resources.push((name, quantity));
            }
        }
        Ok(Self(resources))
    }

    /// Takes figures as they come; see [`Quantity::nearest`].
    pub fn nearest(map: BTreeMap<String, f64>) -> Self {
        let all = map.into_iter().map(|(name, value)| (name, Quantity::nearest(value)));
        Self(all.filter(|(_, quantity)| *quantity > Quantity::ZERO).collect())
    }

    pub fn to_map(&self) -> BTreeMap<String, f64> {
        self.iter().map(|(name, quantity)| (name.to_owned(), quantity.as_f64())).collect()
    }

    /// As a map with the same keys as `names`, zeros included.
    pub fn to_map_over(&self, names: &Self) -> BTreeMap<String, f64> {
        names.iter().map(|(name, _)| (name.to_owned(), self.get(name).as_f64())).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Quantity)> {
        self.0.iter().map(|(name, quantity)| (name.as_str(), *quantity))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Quantity {
        self.position(name).map_or(Quantity::ZERO, |at| self.0[at].1)
    }

    pub fn set(&mut self, name: &str, quantity: Quantity) {
        match (self.position(name), quantity > Quantity::ZERO) {
            (Ok(at), true) => self.0[at].1 = quantity,
            (Ok(at), false) => drop(self.0.remove(at)),
            (Err(at), true) => self.0.insert(at, (name.to_owned(), quantity)),
            (Err(_), false) => {}
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    pub fn covers(&self, demand: &Self) -> bool {
        demand.iter().all(|(name, quantity)| self.get(name) >= quantity)
    }

    pub fn add(&mut self, other: &Self) {
        for (name, quantity) in other.iter() {
            self.set(name, self.get(name) + quantity);
        }
    }

    /// Stops at zero.
    pub fn subtract(&mut self, other: &Self) {
        for (name, quantity) in other.iter() {
            self.set(name, self.get(name) - quantity);
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.0.iter().map(|entry| size_of_val(entry) + entry.0.len()).sum()
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(held, _)| held.as_str().cmp(name))
    }
}

/// A later entry replaces an earlier one of the same name.
impl<S: AsRef<str>> FromIterator<(S, Quantity)> for Resources {
    fn from_iter<I: IntoIterator<Item = (S, Quantity)>>(entries: I) -> Self {
        let mut resources = Self::default();
        entries.into_iter().for_each(|(name, quantity)| resources.set(name.as_ref(), quantity));
        resources
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&describe(&self.to_map()))
    }
}

/// Such as `2 CPU, 4.0 GiB memory`.
pub fn describe(resources: &BTreeMap<String, f64>) -> String {
    let parts: Vec<_> = resources.iter().map(|(name, value)| format!("{} {name}", amount(name, *value))).collect();
    if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
}

/// A figure in the unit of the resource `name`.
pub fn amount(name: &str, value: f64) -> String {
    match name {
        MEMORY | "object_store_memory" => text::size(value as u64),
        _ => Quantity::nearest(value).to_string(),
    }
}

/// Reads `--resource K=V`. The built-in resources may be spelled in any case, and memory as a size.
pub fn parse_entry(entry: &str) -> Result<(String, Quantity), Invalid> {
    let (name, value) = text::parse_pair(entry)?;
    text::check_name("a resource's name", &name)?;
    let name = [CPU, GPU, MEMORY].into_iter().find(|known| known.eq_ignore_ascii_case(&name)).unwrap_or(&name);
    let quantity = if name == MEMORY { parse_memory(&value)? } else { value.parse()? };
    Ok((name.to_owned(), quantity))
}

pub fn parse_memory(size: &str) -> Result<Quantity, Invalid> {
    Quantity::new(text::parse_size(size)? as f64)
}
