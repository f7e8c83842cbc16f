"""The console, in a real browser."""

from harness import eventually, http_get
from members import Group
from playwright.sync_api import expect

expect.set_options(timeout=30_000)

MARKUP = "<script>document.title='owned'</script><img src=x>"


def test_it_shows_nothing_without_its_key_and_the_key_opens_nothing_else(site, browser):
    page = browser.new_page()
    page.goto(f"http://{site.address}/")
    expect(page.locator("#signed-out")).to_contain_text("muster ui")
    expect(page.locator("main")).to_be_hidden()

    link = site.muster("ui").strip()
    page.goto(link)
    expect(page.locator("#nodes tbody tr")).to_have_count(1)
    key = link.split("#key=")[1]
    assert key not in page.url
    assert site.token not in link
    assert [http_get(f"http://{site.address}{path}", key)[0] for path in ("/api/nodes", "/metrics")] == [200, 401]
    assert site.try_muster("run", "--", "true", env={"MUSTER_TOKEN": key}).returncode == 125

    page.goto(f"http://localhost:{site.port}/healthz")
    steal = f"fetch('http://{site.address}/api/nodes', {{credentials: 'include'}}).then(() => 'read', () => 'blocked')"
    assert page.evaluate(steal) == "blocked"


def test_it_follows_the_cluster_and_shows_users_text_as_text(home, browser):
    home.start_gcs("--node-timeout", "2s")
    page, errors = browser.new_page(color_scheme="dark"), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(home.muster("ui").strip())
    expect(page.locator("#no-nodes")).to_be_visible()
    expect(page.locator("#waiting")).to_have_text("Nothing is waiting.")

    doomed = home.add_node(MARKUP, "--label", "<b>=<i>")
    home.add_node("plain", cpus=2)
    home.detach("echo <b>", "--cpus", 9, "--name", MARKUP)
    expect(page.locator("#waiting")).to_contain_text("no node could ever fit this")
    expect(page.locator("#waiting")).to_contain_text(MARKUP)
    expect(page.locator("#waiting .command")).to_have_text("sh -c 'echo <b>'")
    expect(page.locator("#runs tbody")).to_contain_text(MARKUP + "sh -c 'echo <b>'")
    expect(page.locator("#capacity")).to_contain_text("0 taken of 3")
    names = page.locator("#nodes tbody a")
    page.get_by_role("button", name="Name").click()
    expect(names).to_have_text(["plain", MARKUP])
    page.fill("#search", "<B>=")
    expect(names).to_have_text([MARKUP])

    page.locator("#map").click(position={"x": 5, "y": 5})
    expect(page.locator("#detail")).to_contain_text("<b>=<i>")
    doomed.kill()
    expect(page.locator("#detail")).to_contain_text("Connection refused")
    expect(page.locator("#fleet-counts")).to_have_text("1 alive, 1 dead")
    assert (page.title(), page.locator("body img, body script, body b").count(), errors) == ("Muster", 0, [])

    home.gcs.kill()
    expect(page.locator("#connection")).to_contain_text("Disconnected")
    home.restart_gcs()
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_silent_node_stands_out_until_it_answers(home, browser):
    home.start_gcs("--node-timeout", "10m")
    raylet, page = home.add_node("a"), browser.new_page(color_scheme="light")
    page.goto(home.muster("ui").strip())
    page.locator("#nodes tbody a").click()

    def square():
        return page.evaluate("[...document.getElementById('map').getContext('2d').getImageData(9, 9, 1, 1).data]")

    expect(page.locator("#nodes tbody .alive")).to_be_visible()
    healthy = square()
    with raylet.paused():
        expect(page.locator("#nodes tbody .silent")).to_have_text("silent")
        expect(page.locator("#detail")).to_contain_text("no answer")
        assert square() != healthy
    expect(page.locator("#nodes tbody .alive")).to_be_visible()
    assert square() == healthy


def test_redrawing_keeps_focus_and_selections_and_long_names_fit(home, browser):
    home.start_gcs()
    home.add_node("a", "--resource", "licence=0.001,gpu_memory=80")
    home.add_node("b" * 300)
    run = home.detach("true", "--cpus", 9, "--name", "n" * 300)
    page = browser.new_page(viewport={"width": 1000, "height": 1200})
    page.goto(home.muster("ui").strip())

    def redrawn():
        polls = page.locator("#poller").inner_text()
        expect(page.locator("#poller")).not_to_have_text(polls, use_inner_text=True)

    page.locator("#waiting").get_by_text(run[:8]).dblclick()
    redrawn()
    assert page.evaluate("getSelection().toString().trim()") == run[:8]
    page.locator("#map").hover(position={"x": 45, "y": 5})
    expect(page.locator("#hover")).to_contain_text("bbb")
    boxes = "[document.documentElement, ...document.querySelectorAll('.scroll')]"
    assert page.evaluate(boxes + ".every((box) => box.scrollWidth <= 1000)")

    page.locator("#nodes tbody a").first.focus()
    home.add_node("0-sorts-first")
    expect(page.locator("#nodes tbody a")).to_have_count(3)
    page.keyboard.press("Enter")
    expect(page.locator("#detail h3")).to_have_text("aalive")
    expect(page.locator("#detail")).to_contain_text("licence: 0 of 0.001 taken")
    expect(page.locator("#detail")).to_contain_text("gpu_memory: 0 of 80 taken")
    redrawn()
    page.keyboard.press("Enter")
    expect(page.locator("#detail")).to_be_hidden()


def open_page(cluster, browser, **options):
    page = browser.new_context(**options).new_page()
    page.goto(cluster.muster("ui").strip())
    return page


def test_a_failed_run_has_its_cause_and_shows_its_output_only_to_a_link_that_may_read_it(site, browser):
    run = site.detach("echo '<b>last words'; exit 3", "--name", "broken", "--memory", "64MiB")
    site.detach("exit $((MUSTER_TASK == 7))", "--name", "sweep", "--array", "1-9")
    page = open_page(site, browser)
    expect(page.locator("#runs tr", has_text="broken")).to_contain_text("exit code 3")
    expect(page.locator("#runs tr", has_text="sweep")).to_contain_text("9 of 9 tasks, 1 failed")
    page.get_by_role("link", name="broken").click()
    expect(page.locator("#run")).to_contain_text("of the 64 MiB asked for")
    expect(page.locator("#output")).to_have_text("<b>last words")

    viewer = site.muster("token", "create", "--user", "vi", "--role", "viewer").strip()
    other = browser.new_page()
    other.goto(site.muster("ui", env={"MUSTER_TOKEN": viewer}).strip() + f"&run={run}")
    expect(other.locator("#output")).to_contain_text("belongs to")
    expect(other.locator("#connection")).to_have_text("Live")
    assert viewer not in other.evaluate("JSON.stringify([localStorage, sessionStorage])")

    shared = page.url
    assert shared.endswith(f"#run={run}")
    page.locator("#run").get_by_role("link", name="a", exact=True).click()
    expect(page.locator("#detail h3")).to_have_text("aalive")
    page = page.context.new_page()
    page.goto(shared)
    expect(page.locator("#run h3")).to_have_text("brokenfailed")
    page.goto(f"http://{site.address}/#run=sweep")
    page.locator("#run table").get_by_role("link", name="a", exact=True).click()
    expect(page.locator("#detail h3")).to_have_text("aalive")


def test_every_waiting_run_can_be_found(site, browser):
    for number in range(30):
        site.muster("run", "-d", "--cpus", 2 + number, "--name", f"w{number}", "--", "true", env={"LOGNAME": "ann"})
    site.muster("run", "--name", "done", "--", "true", env={"LOGNAME": "anna"})
    page = open_page(site, browser)
    names = page.locator("#runs td:first-child a")
    page.get_by_role("link", name="List all 30 waiting runs").click()
    expect(names).to_have_text([f"w{number}" for number in range(29, 4, -1)])
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["w4", "w3", "w2", "w1", "w0"])
    page.select_option("#run-state", "")
    for words, found in [("W17", ["w17"]), ("anna", ["done"]), ("owner=ann w9", ["w9"])]:
        page.fill("#run-search", words)
        expect(names).to_have_text(found)


def test_a_node_opens_in_view_with_its_runs_and_search_is_exact(home, browser):
    home.start_gcs()
    home.add_node("db", "--label", "rack=1")
    for number in range(8):
        home.add_node(f"n{number}", "--label", "rack=10")
    home.start_sleeper("--name", "resident", "--node", "n7")
    page = open_page(home, browser, viewport={"width": 900, "height": 400})
    names = page.locator("#nodes tbody a")
    names.last.click()
    expect(page.locator("#detail")).to_be_in_viewport()
    expect(page.locator("#detail").get_by_role("link", name="resident")).to_be_visible()
    expect(page.locator("#detail button")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#detail")).to_be_hidden()
    expect(names.last).to_be_focused()

    for words, found in [("rack=1", ["db"]), (home.node("n0")["id"][20:26], []), ("db", ["db"])]:
        page.fill("#search", words)
        expect(names).to_have_text(found)


def test_nodes_that_are_not_heard_from_count_as_silent_and_not_as_full(home, browser):
    home.start_gcs("--node-timeout", "10m")
    home.add_node("a", cpus=12)
    quiet = home.add_node("b", cpus=12)
    home.start_sleeper("--cpus", 3, "--node", "b")
    with quiet.paused():
        home.restart_gcs()
        eventually(lambda: home.json("status")["poller"]["unheard_nodes"] == 1)
        page = open_page(home, browser)
        expect(page.locator("#fleet-counts")).to_have_text("1 alive, 1 silent")
        expect(page.locator("#capacity")).to_contain_text("3 taken of 24")
        points = page.locator("#capacity polyline").first.get_attribute("points").split()
        assert len(points) > 1 and {point.split(",")[1] for point in points} == {"86"}


def test_on_a_phone_the_reason_for_waiting_is_on_the_screen(site, browser):
    site.detach("true", "--cpus", 9)
    page = open_page(site, browser, viewport={"width": 360, "height": 700})
    reason = page.locator("#waiting li", has_text="no node could ever fit this")
    reason.scroll_into_view_if_needed()
    expect(reason).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_hang_is_shown_at_once_and_a_stray_character_does_no_harm(site, browser):
    page = browser.new_page()
    page.goto(site.muster("ui").strip() + "\u2026")
    expect(page.locator("#connection")).to_have_text("Live")
    with site.gcs.paused():
        # Sooner than the request itself gives up.
        expect(page.locator("#connection")).to_contain_text("Disconnected", timeout=8000)
    expect(page.locator("#connection")).to_have_text("Live")
    page.goto(f"http://{site.address}/#key=wrong\u2026")
    expect(page.locator("#connection")).to_have_text("Signed out")


def test_it_shows_the_members_through_a_follower_over_tls(home, browser):
    group = Group(home).start()
    key = home.muster("ui").strip().split("#")[1]
    page = browser.new_page(ignore_https_errors=True)
    page.goto(f"https://{group.followers[0].address}/#{key}")
    expect(page.locator("#members tr", has_text="leader")).to_contain_text(group.leader.address)
    expect(page.locator("#members tr", has_text="follower")).to_have_count(2)
