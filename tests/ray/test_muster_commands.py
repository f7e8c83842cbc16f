"""`muster`, the console and Ray's own dashboard, against a real Ray cluster on default health settings."""

import re
from pathlib import Path

import pytest
import ray
from harness import ROOT, http_get, one_line
from playwright.sync_api import expect
from ray.util import placement_group
from tabs import panel, row
from testbed import Testbed, death_message, eventually, get, node_record
from workloads import Tally, locate

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def cluster():
    with Testbed(dashboard=True) as bed:
        bed.config = {"metrics_report_interval_ms": 1000}
        bed.add_node("head", zone="north")
        yield bed


@pytest.fixture
def muster(bed, home):
    """Finds Ray's token where Ray keeps it."""
    home.env.update(MUSTER_GCS=bed.address, RAY_AUTH_TOKEN_PATH=str(Path.home() / ".ray" / "auth_token"))
    return home


def token():
    return (Path.home() / ".ray" / "auth_token").read_text().strip()


def test_status_nodes_and_kv_work_and_both_kinds_of_node_share_the_gcs(bed, muster):
    assert (muster.node("head")["kind"], muster.node("head")["id"]) == ("ray", bed.ids["head"])
    assert muster.muster("kv", "get", "gcs_pid") == str(bed.gcs().pid)
    muster.add_node("own", env={"MUSTER_TOKEN": token()})
    assert muster.muster("run", "--", "echo", "hi") == "hi\n"
    assert [node["NodeName"] for node in ray.nodes()] == ["head"]
    muster.muster("remove", "own")

    limits = (ROOT / "docs/limits.md").read_text()
    assert [table["name"] for table in muster.json("status")["tables"] if f"`{table['name']}`" not in limits] == []
    exposed = http_get(f"http://{bed.address}/metrics", token())[1]
    used = "".join((ROOT / "deploy" / name).read_text() for name in ("grafana/muster.json", "prometheus/alerts.yml"))
    assert [name for name in re.findall(r"muster_ray_\w+", used) if f"\n{name}" not in exposed] == []


def test_why_explains_an_actor_that_no_label_matches_and_a_group_that_is_too_large(bed, muster):
    lost = Tally.options(name="lost", label_selector={"zone": "south"}).remote()
    group = placement_group([{"CPU": 3}])
    why = eventually(lambda: (why := muster.json("why", "lost"))["verdict"] == "never" and why)
    assert why["nodes_by_reason"] == {"label": 1}
    assert why["id"] == lost._actor_id.hex()
    why = muster.json("why", group.id.hex()[:10])
    assert (why["verdict"], why["nodes_by_reason"], why["nearest_miss"]["free"]) == (
        "never",
        {"resource": 1},
        {"CPU": 2},
    )

    holder, waiter = (Tally.options(name=name, num_cpus=2) for name in ("holder", "waiter"))
    get((holder := holder.remote()).pid.remote())
    waiter = waiter.remote()
    eventually(lambda: "busy now" in muster.muster("why", "waiter"))
    ray.kill(holder)
    get(waiter.pid.remote())


def test_plain_commands_find_the_local_head_and_show_its_jobs_and_what_waits(bed, home):
    del home.env["MUSTER_GCS"]
    watch, job = home.spawn("muster", "watch"), ray.get_runtime_context().get_job_id()
    eventually(lambda: home.muster("kv", "put", "seen", "") == "" and watch.output)
    doomed = Tally.options(name="doomed").remote()
    get(doomed.pid.remote())
    ray.kill(doomed)
    watch.says("doomed is DEAD")
    assert "ray.kill" in home.muster("why", "doomed")
    for key in ("__autoscaling_status", "after-it"):
        home.muster("kv", "put", key, "")
    assert "__autoscaling_status" not in watch.says("after-it").output

    _waiting = Tally.options(name="huge", num_cpus=9).remote(), locate.options(num_gpus=1).remote()
    placement_group([{"CPU": 3}] * 2, name="wide")

    def check():
        status = home.json("status")["ray"]
        assert (status["jobs"]["RUNNING"], status["waiting_actors"], status["waiting_placement_groups"]) == (1, 1, 1)
        why = home.muster("why", job)
        return all(re.search(f"{part}.*: no node could ever", why) for part in ("actor huge", "wide", "for .*GPU"))

    eventually(check)
    assert "1 waiting for a node" in home.muster("status")
    assert [line.split()[0] for line in home.muster("ps").splitlines()[1:]] == ["job", "actor", "group"]
    assert home.json("ps") == [] and [it["name"] for it in home.json("ps", "--ray")] == ["", "huge", "wide"]
    home.spawn("muster", "run", "--", "true").says("only Ray's nodes").process.terminate()


def test_why_gives_a_constructors_exception_and_tells_namesakes_apart(bed, muster):
    @ray.remote(num_cpus=0)
    class Broken:
        def __init__(self):
            raise ValueError("boom")

    _broken = Broken.options(name="broken").remote()
    eventually(lambda: "Its constructor raised an exception. ValueError: boom" in muster.muster("why", "broken"))

    _twins = [Tally.options(name="twin", namespace=f"of-{cpus}", num_cpus=cpus).remote() for cpus in (0, 9)]
    states = "(it is running)", "(no node could ever"
    eventually(lambda: all(state in muster.try_muster("why", "twin").stderr.decode() for state in states))


def test_an_actor_that_waits_on_a_removed_group_dies_with_a_cause(bed, muster):
    group = placement_group([{"CPU": 3}])
    actor = Tally.options(
        name="inside",
        num_cpus=1,
        scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group),
    ).remote()
    eventually(lambda: muster.json("why", "inside"))
    ray.util.remove_placement_group(group)
    with pytest.raises(ray.exceptions.ActorUnschedulableError, match="placement group was removed"):
        get(actor.pid.remote())


def test_the_console_links_rays_work_to_its_nodes_and_says_what_can_never_run(bed, muster, console):
    group = placement_group([{"CPU": 0.1}], name="squad")
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    member = Tally.options(name="member", num_cpus=0.1, scheduling_strategy=strategy).remote()
    get(member.pid.remote())
    _waiting = Tally.options(name="too-large", num_cpus=999).remote(), placement_group([{"GPU": 9}], name="g9")
    task = locate.options(resources={"unobtainium": 1}).remote()

    page = console(muster, "view=queue", viewport={"width": 900, "height": 700})
    expect(row(page, "Ray's work", "unobtainium")).to_contain_text("no node could ever")
    expect(page.locator("#verdict")).to_have_text("something is wrong")
    ray.cancel(task)

    page.get_by_role("link", name="Ray", exact=True).click()
    expect(row(page, "Actors", "too-large")).to_contain_text("999 CPU")
    expect(row(page, "Placement groups", "g9")).to_contain_text("PENDING")
    expect(panel(page, "Jobs").locator("tbody tr")).to_have_count(1)
    assert page.locator("td [data-state]").evaluate_all("all => all.every((it) => it.getClientRects().length === 1)")
    row(page, "Actors", "member").get_by_role("link", name="squad").click()
    expect(page.locator("h1")).to_contain_text("squad")
    row(page, "Actors", "member").get_by_role("link", name="head").click()
    expect(page.locator("h1")).to_have_text("head alive")
    expect(row(page, "Placement groups", "squad")).to_contain_text("CREATED")
    ray.util.remove_placement_group(group)


def test_rays_dashboard_and_metrics_show_the_cluster(bed, browser):
    actor = Tally.remote()
    get([actor.pid.remote(), locate.remote()])
    page = browser.new_context(extra_http_headers={"Authorization": f"Bearer {token()}"}).new_page()
    job = ray.get_runtime_context().get_job_id()
    for route, text in [
        ("cluster", bed.ids["head"][:5]),
        ("jobs", job),
        ("actors", "Tally"),
        (f"jobs/{job}", "Task Table"),
    ]:
        page.goto(f"{bed.dashboard_url}/#/{route}")
        expect(page.locator("body")).to_contain_text(text)
    page.get_by_text("Task Table").click()
    expect(page.locator("body")).to_contain_text("locate")

    agent = f"http://127.0.0.1:{node_record(bed.ids['head'])['MetricsExportPort']}/metrics"
    series = r'ray_actors\{.*JobId="",Name="Tally".*Source="gcs".*State="ALIVE".*\} 1'
    eventually(lambda: re.search(series, http_get(agent, token())[1]))


def test_a_crashed_raylet_is_told_from_a_silent_one(bed, muster):
    bed.add_node("crasher", cpus=0)
    bed.remove_node("crasher", graceful=False)
    death = eventually(lambda: muster.node("crasher")["death"])
    assert death["cause"] == "crashed"
    assert "process is gone" in death["message"]
    events = Path(ray._private.worker.global_worker.node.get_logs_dir_path()) / "events/event_GCS.log"
    eventually(lambda: "crasher has been marked dead because the detector has missed too many" in events.read_text())


def test_a_drain_goes_through_ray_cannot_be_undone_and_ends_the_work_at_its_deadline(bed, muster):
    bed.add_node("spot", cpus=0)
    actor = Tally.options(resources={"spot": 1}).remote()
    get(actor.pid.remote())
    assert "cannot undo" in muster.muster("drain", "spot", "--deadline", "1h")
    one_line(muster.try_muster("undrain", "spot"), "cannot undo")
    assert muster.node("spot")["state"] == "draining"
    assert get(actor.add.remote()) == 1
    muster.muster("drain", "spot", "--deadline", "1s")
    assert death_message(actor)
    assert eventually(lambda: muster.node("spot")["state"] == "dead")
