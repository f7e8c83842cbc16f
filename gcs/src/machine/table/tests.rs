use muster_common::RunId;

use super::*;
use crate::store::{Contents, RUNS};

#[derive(Clone, Debug, PartialEq)]
struct Job {
    name: &'static str,
    number: u64,
    size: usize,
}

impl Row for Job {
    fn encode(&self) -> Bytes {
        format!("{self:?}").into()
    }

    fn bytes(&self) -> usize {
        self.size
    }

    fn name(&self) -> (&str, u64) {
        (self.name, self.number)
    }
}

fn table(max_ended: usize, max_bytes: usize) -> Table<RunId, Job> {
    Table::new(Some(RUNS), Budget::new("live", 100, usize::MAX), Budget::new("ended", max_ended, max_bytes))
}

fn id(first: u8) -> RunId {
    Id([first, 0, 0, 0, 0, 0, 0, 1])
}

fn job(name: &'static str, number: u64) -> Job {
    Job { name, number, size: 10 }
}

#[test]
fn after_any_changes_the_store_holds_the_rows_and_an_old_snapshot_is_as_it_was() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut table = table(5, usize::MAX);
    let mut disk = Contents::default();
    let encoded = |rows: &Rows<RunId, Job>| {
        let all = rows.live(..).chain(rows.ended(..));
        std::collections::BTreeMap::from_iter(all.map(|(key, row)| (key.bytes(), row.encode())))
    };
    for number in 0..2000 {
        let (snapshot, stored) = (table.snapshot(), disk.clone().take(RUNS));
        let mut touched = BTreeSet::new();
        for _ in 0..4 {
            let (key, row) = (id(rng.u8(..12)), job(rng.choice(["", "a", "b"]).unwrap(), number));
            touched.insert(key);
            match rng.u8(..4) {
                0 => table.insert(key, row),
                1 => _ = table.get_mut(&key).map(|row| row.size += 1),
                2 => _ = table.remove(&key),
                _ => touched.extend(table.archive(key, row, rng.u64(..50)).into_iter().map(|(key, _)| key)),
            }
        }
        let mut writes = Writes { batch: Vec::new(), is_durable: true };
        table.flush(&mut writes);
        let writes = writes.batch;
        assert!(writes.len() <= touched.len(), "a row was written twice");
        writes.into_iter().for_each(|write| disk.apply(write));
        table.check_invariants();
        assert_eq!(disk.clone().take(RUNS), encoded(&table));
        assert_eq!(encoded(&snapshot), stored);
    }
}

#[test]
fn history_sheds_its_lowest_ranks_for_either_limit() {
    let mut table = table(2, 1000);
    let mut archive = |key, rank, size| {
        let forgotten = table.archive(id(key), Job { size, ..job("", 0) }, rank);
        Vec::from_iter(forgotten.iter().map(|(key, _)| key.0[0]))
    };
    assert_eq!([archive(2, 2, 10), archive(1, 3, 10)], [[0; 0]; 2]);
    assert_eq!(archive(3, 4, 10), [2]);
    assert_eq!(archive(4, 5, 900), [1, 3]);
}

#[test]
fn a_reference_is_a_whole_id_or_else_a_name_or_else_a_prefix() {
    let mut table = table(9, usize::MAX);
    table.archive(id(0xa1), job("nightly", 2), 1);
    table.archive(id(0xa2), job("nightly", 1), 2);
    assert_eq!(table.find("nightly"), Found::One(id(0xa1)));
    table.insert(id(0xb1), job("nightly", 0));
    assert_eq!(table.find("nightly"), Found::One(id(0xb1)));
    table.insert(id(0xc1), job("nightly", 3));
    assert_eq!(table.find("nightly"), Found::SharedName(id(0xb1), id(0xc1)));

    assert_eq!([table.find("A"), table.find("a2")], [Found::SharedPrefix(id(0xa1), id(0xa2)), Found::One(id(0xa2))]);
    table.insert(id(0xd1), job("a2", 4));
    table.insert(id(0xd2), job("a200000000000001", 5));
    assert_eq!([table.find("a2"), table.find("a200000000000001")], [Found::One(id(0xd1)), Found::One(id(0xa2))]);
    assert_eq!([table.find(""), table.find("e")], [Found::Nothing; 2]);
}
