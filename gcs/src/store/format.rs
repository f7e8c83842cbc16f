//! The store's formats, which docs/storage.md describes. [`super::upgrade`] moves a store from one to the next.

use anyhow::{Context, bail};
use muster_proto::store::{RunEnvironment, RunRecord};
use prost::Message;

use super::{Contents, META, RUN_ENV, RUNS, Write};

const KEY: &str = "format";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// Of 0.1.0. A GCS reads it only to rewrite it.
    V1 = 1,
    /// Of 0.2.0. A GCS serves from it for as long as a GCS of that release may share the store.
    V2,
    /// Format 2, with more tables and fields.
    V3,
}

impl Format {
    pub const NEWEST: Self = Self::V3;

    pub fn number(self) -> u32 {
        self as u32
    }

    /// The newest that another GCS can read, from what it says. 0.2.0 does not say.
    pub fn newest_of_peer(said: Option<u32>) -> u32 {
        said.unwrap_or(Self::V2.number())
    }

    /// The newest that both this release and a peer with that number can read.
    pub(super) fn shared_with(number: u32) -> Self {
        if number < Self::NEWEST.number() { Self::V2 } else { Self::NEWEST }
    }

    /// `None` for a store that is new, or that only stock Ray has written to.
    pub(super) fn of(contents: &Contents) -> anyhow::Result<Option<Self>> {
        contents.get(META, KEY).map(|mark| Self::parse(mark)).transpose()
    }

    /// The format that `write` moves a store to, if it is a [`Format::mark`].
    pub(super) fn set_by(write: &Write) -> anyhow::Result<Option<Self>> {
        match &write.value {
            Some(mark) if write.table == META && write.key == KEY => Self::parse(mark).map(Some),
            _ => Ok(None),
        }
    }

    /// Like [`Format::of`], and leaves the rest, in which a new store reads as empty.
    pub(super) fn take_from(contents: &mut Contents) -> anyhow::Result<Option<Self>> {
        let format = Self::of(contents)?;
        contents.apply(Write::delete(META, KEY));
        Ok(format)
    }

    /// The row that says that a store is in this format.
    pub(super) fn mark(self) -> Write {
        Write::put(META, KEY, self.to_string())
    }

    fn parse(mark: &[u8]) -> anyhow::Result<Self> {
        Ok(match mark {
            b"1" => Self::V1,
            b"2" => Self::V2,
            b"3" => Self::V3,
            _ => bail!(
                "it has format {:?}, and this release reads formats 1 to {}: use a newer Muster",
                String::from_utf8_lossy(mark),
                Self::NEWEST
            ),
        })
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.number().fmt(f)
    }
}

/// Brings `contents` to a format that a GCS can serve from. Returns the writes that did so, to be stored all or none.
pub(super) fn make_usable(contents: &mut Contents) -> anyhow::Result<Vec<Write>> {
    let mut writes = match Format::of(contents)? {
        None => Vec::new(),
        Some(Format::V1) => move_variables_out_of_runs(contents)?,
        Some(Format::V2 | Format::V3) => return Ok(Vec::new()),
    };
    writes.push(Format::NEWEST.mark());
    writes.iter().for_each(|write| contents.apply(write.clone()));
    Ok(writes)
}

fn move_variables_out_of_runs(contents: &Contents) -> anyhow::Result<Vec<Write>> {
    let mut writes = Vec::new();
    for (id, row) in contents.0.get(RUNS).into_iter().flatten() {
        let mut record =
            RunRecord::decode(row.clone()).with_context(|| format!("the store's table {RUNS} is damaged"))?;
        let spec = record.run.as_mut().and_then(|run| run.spec.as_mut());
        let env = spec.map(|spec| std::mem::take(&mut spec.env)).unwrap_or_default();
        if !env.is_empty() {
            writes.push(Write::put(RUN_ENV, id.clone(), RunEnvironment { env }.encode_to_vec()));
            writes.push(Write::put(RUNS, id.clone(), record.encode_to_vec()));
        }
    }
    Ok(writes)
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Run, RunSpec};

    use super::*;

    fn record(env: &[(&str, &str)]) -> Vec<u8> {
        let env = env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let spec = RunSpec { command: vec!["train".into()], env, ..RunSpec::default() };
        RunRecord { run: Some(Run { spec: Some(spec), ..Run::default() }), ..RunRecord::default() }.encode_to_vec()
    }

    #[test]
    fn format_1_gives_up_its_variables_and_nothing_else_changes() {
        let mut contents = Contents::from_iter([
            Format::V1.mark(),
            Write::put(RUNS, "with", record(&[("KEY", "secret")])),
            Write::put(RUNS, "without", record(&[])),
        ]);
        let mut stored = contents.clone();
        make_usable(&mut contents).unwrap().into_iter().for_each(|write| stored.apply(write));

        let variables = RunEnvironment { env: [("KEY".into(), "secret".into())].into() };
        let expected = Contents::from_iter([
            Format::NEWEST.mark(),
            Write::put(RUNS, "with", record(&[])),
            Write::put(RUNS, "without", record(&[])),
            Write::put(RUN_ENV, "with", variables.encode_to_vec()),
        ]);
        assert_eq!([&contents, &stored], [&expected; 2]);
        assert_eq!(make_usable(&mut contents).unwrap(), []);
    }
}
