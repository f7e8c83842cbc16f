//! The store's format, and the steps that bring an older one up to date. docs/storage.md describes each.

use anyhow::{Context, bail};
use muster_proto::store::{RunEnvironment, RunRecord};
use prost::Message;

use super::{Contents, META, RUN_ENV, RUNS, Write};

const FORMAT: &str = "2";
const FORMAT_KEY: &str = "format";

/// Brings `contents` to this release's format. Returns the writes that did so, which must be stored all or none.
pub(super) fn upgrade(contents: &mut Contents) -> anyhow::Result<Vec<Write>> {
    // A store that is new, or that stock Ray wrote, names no format.
    let found = contents.get(META, FORMAT_KEY).map_or("1".into(), |format| String::from_utf8_lossy(format));
    let mut writes = match &*found {
        FORMAT => return Ok(Vec::new()),
        "1" => move_variables_out_of_runs(contents)?,
        _ => bail!("it has format {found:?}, and this release reads formats 1 to {FORMAT}: use a newer Muster"),
    };
    writes.push(Write::put(META, FORMAT_KEY, FORMAT));
    writes.iter().for_each(|write| contents.apply(write.clone()));
    Ok(writes)
}

/// What the rest of the GCS is given, so that a new store reads as empty.
pub(super) fn without_mark(mut contents: Contents) -> Contents {
    contents.apply(Write::delete(META, FORMAT_KEY));
    contents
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
            Write::put(META, FORMAT_KEY, "1"),
            Write::put(RUNS, "with", record(&[("KEY", "secret")])),
            Write::put(RUNS, "without", record(&[])),
        ]);
        let mut stored = contents.clone();
        upgrade(&mut contents).unwrap().into_iter().for_each(|write| stored.apply(write));

        let variables = RunEnvironment { env: [("KEY".into(), "secret".into())].into() };
        let expected = Contents::from_iter([
            Write::put(META, FORMAT_KEY, "2"),
            Write::put(RUNS, "with", record(&[])),
            Write::put(RUNS, "without", record(&[])),
            Write::put(RUN_ENV, "with", variables.encode_to_vec()),
        ]);
        assert_eq!([&contents, &stored], [&expected; 2]);
        assert_eq!(upgrade(&mut contents).unwrap(), []);
    }
}
