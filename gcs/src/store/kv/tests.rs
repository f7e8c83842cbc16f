use std::collections::BTreeSet;

use futures_util::FutureExt;

use super::*;

fn kv(journal: &Journal, max_bytes: usize) -> Kv {
    Kv::new(BTreeMap::new(), max_bytes, journal.clone(), Arc::new(Events::new(0)))
}

fn key(name: &str) -> Key {
    Key::fixed("", name)
}

#[tokio::test]
async fn a_listing_from_any_key_is_what_a_scan_of_its_namespace_finds() {
    const NAMESPACES: [&str; 4] = ["", "a", "aa", "b"];
    let kv = kv(&Journal::in_memory(), usize::MAX);
    let mut random = fastrand::Rng::with_seed(1);
    let mut name = |most| {
        let parts = ["!", "@", "@namespace", "@namespace`", "a", ":", "z"];
        String::from_iter((0..random.usize(..=most)).map(|_| parts[random.usize(..parts.len())]))
    };
    let mut model = BTreeSet::new();
    for step in 0..3000 {
        let (namespace, new, prefix, first) = (NAMESPACES[step % 4], name(4), name(2), name(2));
        kv.put(Key::fixed(namespace, &new), Bytes::new(), true).await.unwrap().unwrap();
        model.insert((namespace, new));

        let is_match = |(space, name): &(&str, String)| *space == namespace && name.starts_with(&prefix);
        let expected = model.iter().filter(|entry| is_match(entry) && entry.1 >= first).map(|(_, name)| name.clone());
        let prefix_key = Key::fixed(namespace, &prefix);
        let listed = Vec::from_iter(kv.snapshot().keys(&prefix_key, first.as_bytes()));
        assert_eq!(listed, Vec::from_iter(expected), "{namespace:?}, {prefix:?}, from {first:?}");
        if step % 101 == 0 {
            let deleted = kv.delete(&prefix_key, Match::Prefix).await.unwrap();
            assert_eq!(deleted, model.extract_if(.., is_match).count());
        }
    }
    assert_eq!(kv.budget().entries, model.len());
}

#[tokio::test]
async fn readers_see_what_is_stored_and_writers_what_is_newest() {
    let journal = Journal::without_writer();
    let kv = kv(&journal, usize::MAX);
    let prefix = key("k");
    let mut first = Box::pin(kv.put(key("key"), "first".into(), false));
    let mut second = Box::pin(kv.put(key("key"), "second".into(), false));
    let mut deletion = Box::pin(kv.delete(&prefix, Match::Prefix));
    assert!((&mut first).now_or_never().is_none());
    assert!((&mut second).now_or_never().is_none());
    assert!((&mut deletion).now_or_never().is_none());
    assert_eq!((kv.get(&key("key")), kv.keys(&prefix)), (None, vec![]));

    journal.next_batch(2).finish();
    assert_eq!([first.await, second.await].map(|added| added.unwrap().unwrap()), [true, false]);
    let before = kv.snapshot();
    assert_eq!(kv.get(&key("key")).unwrap(), "first");

    journal.next_batch(1).finish();
    assert_eq!((deletion.await.unwrap(), kv.get(&key("key")), kv.budget().bytes), (1, None, 0));
    assert_eq!(before.keys(&prefix, b"").count(), 1);
}

#[tokio::test]
async fn a_full_kv_refuses_only_what_would_grow_it() {
    let kv = kv(&Journal::in_memory(), ENTRY_OVERHEAD + 11);
    let fits = async |name, size| kv.put(key(name), vec![0; size].into(), true).await.unwrap().is_ok();
    assert_eq!(
        [fits("a", 10).await, fits("a", 11).await, fits("b", 0).await, fits("a", 9).await],
        [true, false, false, true]
    );
}
