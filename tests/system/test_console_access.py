"""Signing in to the console, and what it does when the GCS is in trouble."""

import re

from harness import http_get
from members import Group
from playwright.sync_api import expect
from tabs import column, go, panel

expect.set_options(timeout=30_000)


def test_the_key_leaves_the_address_and_opens_nothing_else(site, console):
    link = site.muster("ui").strip()
    page = console(site, link=link + "\u2026")
    expect(panel(page, "Fleet")).to_contain_text("1 alive")
    key = link.split("#key=")[1]
    assert key not in page.url and site.token not in link
    paths = "/api/nodes", "/metrics", "/sign-in"
    assert [http_get(f"http://{site.address}{path}", key)[0] for path in paths] == [200, 401, 401]
    assert site.try_muster("run", "--", "true", env={"MUSTER_TOKEN": key}).returncode == 125

    page.goto(f"http://localhost:{site.port}/healthz")
    steal = f"fetch('http://{site.address}/api/nodes', {{credentials: 'include'}}).then(() => 'read', () => 'blocked')"
    assert page.evaluate(steal) == "blocked"


def test_signing_in_with_a_token_or_a_link_opens_the_address_that_was_asked_for(site, console):
    page = console(site, link=f"http://{site.address}/#node=a")
    expect(page.locator("#sign-in")).to_contain_text("muster ui")
    expect(page.locator("main")).to_be_empty()

    def sign_in(secret):
        page.get_by_label("Link or token").fill(secret)
        page.keyboard.press("Enter")

    sign_in("wrong")
    expect(page.locator("#why-signed-out")).to_contain_text("the token is wrong")
    for secret in (site.token, site.muster("ui").strip()):
        sign_in(secret)
        expect(page.locator("main h1")).to_have_text("a alive")
        assert site.token not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("main")).to_be_empty()
    page.reload()
    expect(page.locator("#connection")).to_have_text("Signed out")
    go(page, "key=cut\u2026")
    expect(page.locator("#why-signed-out")).to_contain_text("cut short")


def test_output_is_for_its_owner_and_goes_from_the_screen_with_their_token(site, console):
    site.add_node("shared", "--run-as", "root")
    ann, viewer = (
        {"MUSTER_TOKEN": site.muster("token", "create", "--user", user, "--role", role).strip()}
        for user, role in [("ann", "user"), ("vi", "viewer")]
    )
    site.muster("run", "--name", "hers", "--", "sh", "-c", "echo $((6 * 7))-secret", env=ann)
    other = console(site, "run=hers", link=site.muster("ui", env=viewer).strip())
    expect(panel(other, "Output")).to_contain_text("belongs to")
    page = console(site, "run=hers", link=site.muster("ui", env=ann).strip())
    expect(panel(page, "Output")).to_contain_text("42-secret")

    for token, shown in [(viewer, "belongs to"), (ann, "42-secret")]:
        page.goto(site.muster("ui", "hers", env=token).strip())
        expect(panel(page, "Output")).to_contain_text(shown)
    with page.expect_response(lambda response: response.status == 401):
        page.goto(site.muster("ui", "hers", "--valid-for", "1ms").strip())
    page.reload()
    expect(panel(page, "Output")).to_contain_text("42-secret")

    page.clock.install()
    site.muster("token", "revoke", "ann")
    expect(page.locator("#connection")).to_have_text("Signed out")
    assert "42-secret" not in page.content()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.clock.run_for(60_000)
    assert requests == []
    expect(other.locator("#connection")).to_have_text("Live")


def test_a_hang_or_a_restart_is_shown_at_once_and_passes(site, console):
    page = console(site)
    expect(page.locator("#connection")).to_have_text("Live")
    with site.gcs.paused():
        # Sooner than a read gives up.
        expect(page.locator("#connection")).to_contain_text("Disconnected", timeout=10_000)
        expect(page.locator("#verdict")).to_be_hidden()
    expect(page.locator("#connection")).to_have_text("Live")
    site.gcs.kill()
    expect(panel(page, "Disconnected")).to_be_visible()
    site.restart_gcs()
    expect(page.locator("#connection")).to_have_text("Live")


def test_it_goes_on_through_another_member_and_without_a_majority_gives_the_survivors_words(home, console):
    group = Group(home).start()
    leader, key = group.leader, home.muster("ui").strip().split("#")[1]
    page = console(home, "view=internals", link=f"https://{leader.address}/#{key}")
    expect(column(page, "Members", "Role")).to_have_count(3)
    leader.daemon.kill()
    expect(page).not_to_have_url(re.compile(leader.address))
    expect(panel(page, "Members").locator("tr", has_text=leader.address)).to_contain_text("unreachable")
    expect(page.locator("#connection")).to_have_text("Live")
    assert page.url.endswith("#view=internals")

    (other,) = (it for it in group.members if it is not leader and it.address not in page.url)
    other.daemon.kill()
    for _ in range(2):
        expect(panel(page, "No member leads")).to_contain_text(re.compile("says: (no GCS leads|.*no majority)"))
        expect(panel(page, "No member leads").locator("[data-state=unreachable]")).to_have_count(2)
        page.reload()
    other.restart()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(panel(page, "GCS")).to_be_visible()


def test_it_leaves_a_member_that_is_cut_off_from_the_others(home, switch, console):
    home.env.update(MUSTER_TOKEN="the cluster's", MUSTER_PLAINTEXT="1")
    group = Group(home, [switch.add() for _ in range(3)]).start()
    leader, followers, key = group.leader, group.followers, home.muster("ui").strip().split("#")[1]
    page = console(home, "view=internals", link=f"http://{leader.address}/#{key}")
    expect(column(page, "Members", "Role")).to_have_count(3)
    leader.machine.cut_off_from([it.machine for it in followers])
    expect(page).not_to_have_url(re.compile(leader.address))
    expect(page.locator("#verdict")).to_have_text("something is wrong")


def test_http_from_another_machine_leads_to_https(home, switch, console):
    machine = switch.add()
    address = f"{machine.ip}:{home.port}"
    home.start_gcs("--listen", address, prefix=machine.prefix)
    page = console(home, link=f"http://{address}/#view=nodes")
    expect(page.locator("#sign-in")).to_be_visible()
    assert page.url == f"https://{address}/#view=nodes"
