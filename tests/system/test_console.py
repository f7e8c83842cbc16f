"""The console's pages of the cluster: problems, nodes, GPUs and owners."""

import re
import signal

from harness import eventually
from members import Group
from nvml import Driver
from playwright.sync_api import expect
from tabs import MARKUP, await_redraws, column, go, panel, row

expect.set_options(timeout=30_000)

FITS_THE_WINDOW = "document.documentElement.scrollWidth === innerWidth"


def problems(page):
    return page.locator("#problems li")


def first_square(page):
    return page.locator("canvas").evaluate("(map) => [...map.getContext('2d').getImageData(9, 9, 1, 1).data]")


def test_raylets_that_were_upgraded_or_started_again_are_not_dead(home, console):
    home.start_gcs()
    upgraded, restarted = home.add_node("a", "--data-dir", "a"), home.add_node("b", "--data-dir", "b")
    upgraded.signal(signal.SIGUSR2)
    eventually(lambda: upgraded.output.count("joined the cluster") == 2)
    for _ in range(2):
        restarted.signal(signal.SIGTERM)
        restarted.wait()
        restarted = home.add_node("b", "--data-dir", "b")
    page = console(home)
    expect(panel(page, "Fleet").locator(".summary")).to_have_text("2 alive")
    expect(page.locator("#problems")).to_have_text("Nothing is wrong.")
    assert re.search(r"Problems +none\n.*Nodes +2 alive\n", home.muster("status"), re.DOTALL)


def test_the_first_screen_and_status_give_the_same_problems(home, console):
    group, driver = Group(home).start("--node-timeout", "2s"), Driver(home)
    home.add_node("broken", "--health-check", "echo /data is missing; false")
    home.add_node("gpu-7", env=driver.env)
    doomed = [home.add_node(name) for name in ("c", "d")]
    home.add_node("e")
    home.add_node("f")
    lost = group.followers[0]
    for daemon in [*doomed, lost.daemon]:
        daemon.kill()
    driver.set("ecc-3", 2)
    home.detach("true", "--cpus", 99, "--name", "huge")

    page = console(home)
    expected = [f"member {lost.address} is unreachable", "node c is dead", "node d is dead", "/data is missing"]
    expect(problems(page)).to_contain_text([*expected, "GPU 3 of node gpu-7", "huge"])
    expect(problems(page).last).to_be_in_viewport()
    listed = [problem["summary"] for problem in home.json("status")["problems"]]
    assert problems(page).all_inner_texts()[1:] == listed[1:] and all(it in home.muster("status") for it in listed[1:])

    home.muster("remove", "c")
    expect(problems(page).get_by_text("node c is dead")).to_have_count(0)
    problems(page).get_by_text("node broken takes no work").click()
    expect(page.locator("h1")).to_have_text("broken takes no work")
    expect(page.locator("#verdict")).to_have_text("something is wrong")


def test_it_follows_the_cluster_and_shows_users_text_as_text(home, console):
    home.start_gcs("--node-timeout", "2s")
    page = console(home, color_scheme="dark")
    expect(panel(page, "Fleet")).to_contain_text("No node has joined yet")
    doomed = home.add_node(MARKUP, "--label", "<b>=<i>")
    home.add_node("plain", cpus=2)
    home.muster("run", "-d", "--cpus", 9, "--name", MARKUP, "--", "echo", "<b>", env={"LOGNAME": "<b>"})
    expect(panel(page, "CPUs")).to_contain_text("0 taken of 3")
    expect(problems(page)).to_contain_text([MARKUP])
    for place in ("view=runs", "view=queue", "owner=<b>"):
        go(page, place)
        expect(page.locator("td[data-label=Run]")).to_have_text(MARKUP + "echo '<b>'")

    go(page, "view=nodes")
    page.get_by_role("link", name="Name", exact=True).click()
    expect(column(page, "List", "Name")).to_have_text(["plain", MARKUP])
    page.locator("canvas").click(position={"x": 5, "y": 5})
    expect(panel(page, "Node")).to_contain_text("<b>=<i>")
    doomed.kill()
    expect(panel(page, "Node")).to_contain_text("Connection refused")
    expect(page.locator("h1")).to_have_text(f"{MARKUP} dead")
    assert (page.title(), page.locator("body img, body script, body b").count()) == (f"{MARKUP} · Muster", 0)


def test_a_silent_node_stands_out_until_it_answers(home, console):
    home.start_gcs("--node-timeout", "10m")
    raylet, page = home.add_node("a"), console(home, "view=nodes")
    expect(column(page, "List", "State")).to_have_text("alive")
    healthy = first_square(page)
    with raylet.paused():
        expect(column(page, "List", "State")).to_contain_text(re.compile("silent.*no answer"))
        assert first_square(page) != healthy
    expect(column(page, "List", "State")).to_have_text("alive")
    assert first_square(page) == healthy


def test_nodes_that_are_not_heard_from_count_as_silent_and_not_as_full(home, console):
    home.start_gcs("--node-timeout", "10m")
    home.add_node("a", cpus=12)
    quiet = home.add_node("b", cpus=12)
    home.start_sleeper("--cpus", 3, "--node", "b")
    with quiet.paused():
        home.restart_gcs()
        page = console(home)
        expect(panel(page, "Fleet").locator(".summary")).to_have_text("1 alive, 1 silent")
        expect(panel(page, "CPUs")).to_contain_text("3 taken of 24")
        assert heights(page, "amount") == {3 / 24}


def heights(page, line):
    """As shares of the axis."""
    points = panel(page, "CPUs").locator(f"polyline.{line}").get_attribute("points").split()
    return {1 - float(point.split(",")[1]) / 100 for point in points}


def test_a_chart_has_an_axis_so_what_stays_taken_stays_level_while_nodes_join(home, console):
    home.start_gcs()
    home.add_node("a", cpus=28)
    home.start_sleeper("--cpus", 28)
    # Its chart then has no sample from before the run.
    home.restart_gcs()
    page = console(home)
    expect(panel(page, "CPUs").locator(".amounts span")).to_have_text(["28", "14", "0"])
    home.add_node("b", cpus=84)
    expect(panel(page, "CPUs").locator(".amounts span")).to_have_text(["112", "56", "0"])
    assert (heights(page, "amount"), heights(page, "bound")) == ({0.25}, {0.25, 1})


def test_a_node_whose_gpus_are_all_taken_looks_full_and_says_by_whom(home, console):
    home.start_gcs()
    driver = Driver(home)
    home.add_node("gpu-7", cpus=64, env=driver.env)
    page = console(home, "view=nodes")
    expect(column(page, "List", "GPUs")).to_have_text("0 of 8")
    empty = first_square(page)
    home.muster("run", "-d", "--gpus", 8, "--name", "train", "--", "sleep", 600, env={"LOGNAME": "ann"})
    driver.set("use-0", 80)
    expect(column(page, "List", "Taken by")).to_have_text("ann")
    assert first_square(page) != empty

    go(page, "view=gpus")
    tiles = page.locator(".tiles li")
    expect(tiles.first).to_contain_text(re.compile("GPU 0 taken.*train of ann.*80%"))
    expect(tiles.last).to_contain_text(re.compile("GPU 7 idle.*train of ann.*0%"))
    page.select_option("select", "free")
    expect(panel(page, "Devices")).to_contain_text("No GPU matches")


def test_usage_and_limits_are_shown_by_owner_over_a_period(site, console):
    site.muster("limit", "set", "ann", "--gpus", 4)
    site.muster("limit", "set", "bob", "--max-time", "2h")
    site.muster("run", "-d", "--name", "hers", "--", "sleep", 600, env={"LOGNAME": "ann"})
    page = console(site, "view=owners")
    expect(row(page, "Usage", "ann")).to_contain_text("1 CPU")
    expect(row(page, "Limits", "bob")).to_contain_text("2 h")
    row(page, "Usage", "ann").get_by_role("link").click()
    expect(row(page, "Running", "hers")).to_be_visible()
    expect(panel(page, "Limits").locator("tbody tr")).to_have_text(["ann4 GPU"])
    expect(column(page, "Usage", "CPU hours")).to_be_visible()
    for as_typed in ("0002-01-01", "2020-01-01"):
        page.get_by_label("Through").fill(as_typed)
        expect(column(page, "Usage", "CPU hours")).to_have_count(0)


def test_going_back_from_a_node_returns_to_the_same_place_and_search_is_exact(home, console):
    home.start_gcs()
    home.add_node("db", "--label", "rack=1")
    for number in range(8):
        home.add_node(f"n{number}", "--label", "rack=10")
    home.start_sleeper("--name", "resident", "--node", "n7")
    page = console(home, "view=nodes", viewport={"width": 1000, "height": 300})
    names = column(page, "List", "Name").get_by_role("link")
    names.last.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    names.last.click()
    expect(page.locator("h1", has_text="n7")).to_be_in_viewport()
    expect(row(page, "Running", "resident")).to_be_visible()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(names.last).to_be_in_viewport()
        assert page.evaluate("scrollY") == position > 0

    heading = panel(page, "List").get_by_role("columnheader", name="Name")
    heading.get_by_role("link").dispatch_event("click")
    expect(heading).to_have_attribute("aria-sort", "descending")
    page.reload()
    expect(names.last).to_be_in_viewport()
    assert page.evaluate("scrollY") == position

    for words, found in [("rack=1", ["db"]), (home.node("n0")["id"][20:26], []), ("DB", ["db"])]:
        page.get_by_role("searchbox").fill(words)
        expect(names).to_have_text(found)
    page.reload()
    expect(names).to_have_text(["db"])


def test_redrawing_keeps_focus_and_selections(home, console):
    home.start_gcs()
    home.add_node("a", "--resource", "licence=0.001,gpu_memory=80")
    page = console(home, "view=nodes")
    column(page, "List", "State").get_by_text("alive").dblclick()
    await_redraws(page)
    assert page.evaluate("getSelection().toString().trim()") == "alive"

    column(page, "List", "Name").get_by_role("link").focus()
    home.add_node("0-sorts-first")
    expect(column(page, "List", "Name")).to_have_text(["0-sorts-first", "a"])
    page.keyboard.press("Enter")
    expect(panel(page, "Resources").locator("dl > div")).to_contain_text(["gpu_memory0 of 80", "licence0 of 0.001"])


def test_every_page_fits_a_phone_and_a_desktop_whatever_the_names(home, console):
    home.start_gcs()
    home.add_node("b" * 300, "--gpus", 2)
    home.muster("run", "-d", "--gpus", 1, "--name", "r" * 300, "--", "sleep", 600, env={"LOGNAME": "o" * 60})
    run = home.detach("x" * 300, "--cpus", 9, "--name", "n" * 300)
    views = [f"view={view}" for view in ("overview", "runs", "nodes", "gpus", "owners", "internals")]
    for width in (360, 1000):
        page = console(home, viewport={"width": width, "height": 700})
        for place in [*views, f"run={run}", f"node={'b' * 300}", "view=queue"]:
            go(page, "node=none")
            expect(page.locator("h1")).to_have_text("Not found")
            go(page, place)
            expect(page.locator("h1")).not_to_have_text("Not found")
            assert page.evaluate(FITS_THE_WINDOW), (width, place)
        expect(column(page, "In line", "Why")).to_contain_text("no node could ever fit this")
