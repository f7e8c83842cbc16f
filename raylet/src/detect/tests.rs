use std::time::Duration;

use super::gpu::Card;
use super::*;

const GIB: f64 = (1u64 << 30) as f64;
const V2_MOUNT: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

/// A host with 16 CPUs in the affinity mask and 64 GiB, and these files under `/sys/fs/cgroup`.
fn detect(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> (Hardware, tempfile::TempDir) {
    let root = tempfile::tempdir().unwrap();
    let cgroup_files = files.iter().map(|(path, text)| (format!("sys/fs/cgroup/{path}"), *text));
    for (path, text) in
        cgroup_files.chain([("proc/self/cgroup".into(), memberships), ("proc/self/mountinfo".into(), mounts)])
    {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    (Hardware::within(root.path(), 16.0, 64.0 * GIB, Devices::default()), root)
}

#[test]
fn v2_takes_the_tightest_limit_of_any_ancestor() {
    let files = [
        ("pods/cpu.max", "150000 100000"),
        ("pods/cpu.stat", "usage_usec 2000000\nuser_usec 5"),
        ("pods/web/cpu.max", "400000 100000"),
        ("pods/web/cpuset.cpus.effective", "0-3,8"),
        ("pods/memory.max", "max"),
        ("pods/web/memory.max", "2147483648"),
        ("pods/web/memory.current", "1000"),
        ("pods/web/memory.stat", "anon 600\ninactive_file 300"),
    ];
    let (machine, _root) = detect("0::/pods/web", V2_MOUNT, &files);
    assert_eq!((machine.cpus.value, machine.memory.value), (1.5, 2.0 * GIB));
    assert!(machine.cpus.source.ends_with("pods/cpu.max"), "{}", machine.cpus.source);
    assert_eq!(machine.meter.cpu.unwrap().cpu_time(), Some(Duration::from_secs(2)));
    assert_eq!(machine.meter.memory.unwrap().memory_in_use(), Some(700));
}

#[test]
fn a_cpuset_can_be_tighter_than_the_quota() {
    let files = [("cpu.max", "800000 100000"), ("cpuset.cpus", ""), ("cpuset.cpus.effective", "0-1,6")];
    assert_eq!(detect("0::/", V2_MOUNT, &files).0.cpus.value, 3.0);
}

#[test]
fn unlimited_means_the_host() {
    let v2 = detect("0::/a", V2_MOUNT, &[("a/cpu.max", "max 100000"), ("a/memory.max", "max")]).0;
    let mounts = "1 0 0:1 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n2 0 0:2 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
    let files = [
        ("cpu/cpu.cfs_quota_us", "-1"),
        ("cpu/cpu.cfs_period_us", "100000"),
        ("memory/memory.limit_in_bytes", "9223372036854771712"),
    ];
    let v1 = detect("2:cpu:/\n1:memory:/", mounts, &files).0;
    for machine in [v2, v1, detect("", "", &[]).0] {
        assert_eq!((machine.cpus.value, machine.memory.value), (16.0, 64.0 * GIB));
        assert_eq!((&*machine.cpus.source, &*machine.memory.source), ("the affinity mask", "the host"));
    }
}

#[test]
fn v1_in_a_container_on_a_hybrid_host() {
    let mounts = "\
        1 0 0:1 /docker/a\\134x2db /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n\
        2 0 0:2 /docker/a\\134x2db /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n\
        3 0 0:3 /docker/a\\134x2db /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n\
        4 0 0:4 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw";
    let memberships = "4:cpuset:/docker/a\\x2db\n3:cpu,cpuacct:/docker/a\\x2db\n2:memory:/docker/a\\x2db\n0::/";
    let files = [
        ("cpu,cpuacct/cpu.cfs_quota_us", "25000"),
        ("cpu,cpuacct/cpu.cfs_period_us", "50000"),
        ("cpuset/cpuset.cpus", "0-7"),
        ("memory/memory.limit_in_bytes", "9223372036854771712"),
        ("memory/memory.stat", "cache 1\nhierarchical_memory_limit 1073741824"),
    ];
    let machine = detect(memberships, mounts, &files).0;
    assert_eq!((machine.cpus.value, machine.memory.value), (0.5, GIB));
}

fn whole(uuid: &str) -> Card {
    Card::Whole { uuid: uuid.into() }
}

fn names(cards: &[Card], visible: Option<&str>) -> String {
    Vec::from_iter(Devices::among(cards, visible).found.into_iter().map(|device| device.name)).join(" ")
}

#[test]
fn cuda_visible_devices_narrows_by_index_or_uuid() {
    let cards = ["GPU-aa11", "GPU-aa22", "GPU-bb33"].map(whole);
    let visible = |list| names(&cards, list);
    assert_eq!(visible(None), "0 1 2");
    assert_eq!(visible(Some("2, 0")), "2 0");
    assert_eq!(visible(Some("GPU-bb,GPU-aa22")), "GPU-bb GPU-aa22");
    assert_eq!(visible(Some("1,7,0")), "1");
    assert_eq!(visible(Some("2,GPU-bb33")), "2");
    for nothing in ["", "-1", "GPU-aa", "NoDevFiles"] {
        assert_eq!(visible(Some(nothing)), "", "{nothing}");
    }
    assert!(Devices::among(&cards, Some("1")).spare_names().take(2).eq(["0", "2"]));
}

#[test]
fn a_lost_card_costs_only_itself_and_a_sliced_one_offers_its_slices() {
    let sliced = Card::Sliced { uuid: "GPU-cc".into(), slices: vec!["MIG-1".into(), "MIG-2".into()] };
    let cards = [whole("GPU-aa"), Card::Unusable("it is lost".into()), sliced, whole("GPU-dd")];
    assert_eq!(names(&cards, None), "GPU-aa MIG-1 MIG-2 GPU-dd");
    assert_eq!(names(&cards, Some("1,3,mig-2")), "GPU-dd MIG-2");
    assert_eq!(Devices::among(&cards, None).faults, ["GPU 1 is left out: it is lost"]);
    assert_eq!(Devices::among(&cards, Some("0")).faults, [""; 0]);
}
