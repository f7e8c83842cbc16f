"""The status page, in a real browser."""

from harness import http_get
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
    expect(page.locator("#waiting tbody")).to_contain_text("no node could ever fit this")
    expect(page.locator("#waiting tbody")).to_contain_text(MARKUP + "sh -c echo <b>")
    expect(page.locator("#capacity")).to_contain_text("0 taken of 3")
    names = page.locator("#nodes tbody button")
    page.get_by_role("button", name="Name").click()
    expect(names).to_have_text(["plain", MARKUP])
    page.fill("#search", "<B>=")
    expect(names).to_have_text([MARKUP])

    page.locator("#map").click(position={"x": 5, "y": 5})
    expect(page.locator("#detail")).to_contain_text("<b>=<i>")
    doomed.kill()
    expect(page.locator("#detail")).to_contain_text("Connection refused")
    expect(page.locator("#fleet-counts")).to_have_text("1 alive, 1 dead")
    assert (page.title(), page.locator("main img, main script, main b").count(), errors) == ("Muster", 0, [])

    home.gcs.kill()
    expect(page.locator("#connection")).to_contain_text("Disconnected")
    home.restart_gcs()
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_silent_node_stands_out_until_it_answers(home, browser):
    home.start_gcs("--node-timeout", "10m")
    raylet, page = home.add_node("a"), browser.new_page(color_scheme="light")
    page.goto(home.muster("ui").strip())
    page.locator("#nodes tbody button").click()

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
    home.add_node("a", "--resource", "licence=0.001")
    home.add_node("b" * 300)
    run = home.detach("true", "--cpus", 9, "--name", "n" * 300)
    page = browser.new_page(viewport={"width": 1000, "height": 1200})
    page.goto(home.muster("ui").strip())

    def redrawn():
        polls = page.locator("#poller").inner_text()
        expect(page.locator("#poller")).not_to_have_text(polls, use_inner_text=True)

    page.get_by_text(run[:8]).dblclick()
    redrawn()
    assert page.evaluate("getSelection().toString().trim()") == run[:8]
    assert page.evaluate(
        "[document.body, ...document.querySelectorAll('.scroll')].every((box) => box.scrollWidth <= 1000)"
    )

    names = page.locator("#nodes tbody button")
    names.first.click()
    expect(page.locator("#detail")).to_contain_text("licence: 0 of 0.001 taken")
    page.locator("#detail code").dblclick()
    names.last.press("Enter")
    expect(page.locator("#detail h3")).to_contain_text("bbb")
    page.get_by_role("button", name="Close").focus()
    redrawn()
    page.keyboard.press("Enter")
    expect(page.locator("#detail")).to_be_hidden()
