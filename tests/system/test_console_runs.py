"""The console's pages of work: lists, the queue, one run, and its output."""

import re

from harness import eventually
from playwright.sync_api import expect
from tabs import column, go, panel, row

expect.set_options(timeout=30_000)


def lines(page, stream="stdout"):
    return page.locator(f"[data-stream={stream}] pre > div")


def test_current_work_comes_before_history_and_a_search_finds_commands(home, console):
    home.start_gcs()
    home.add_node("a", cpus=2)
    home.start_sleeper("--name", "long", "--memory", "64MiB")
    for number in range(30):
        home.muster("run", "--", "echo", f"short-{number}")
    home.detach("true", "--name", "next", "--cpus", 2)
    page = console(home, "view=runs")
    expect(page.locator("main h2")).to_have_text(["Running", "Pending", "Finished"])
    expect(row(page, "Running", "long")).to_contain_text("64 MiB memory")
    expect(column(page, "Pending", "Age")).to_have_text(re.compile(r"\d m?s"))
    expect(column(page, "Finished", "Ended").first).to_contain_text(re.compile(r"\b20\d\d\b"))
    page.get_by_role("searchbox").fill("SHORT-3")
    expect(page.locator("td[data-label=Run] code")).to_have_text(["echo short-3"])


def test_every_waiting_run_can_be_found(site, console):
    for number in range(30):
        site.muster("run", "-d", "--cpus", 2 + number, "--name", f"w{number}", "--", "true", env={"LOGNAME": "ann"})
    site.muster("run", "--name", "done", "--", "true", env={"LOGNAME": "anna"})
    page = console(site, "view=queue")
    names = page.locator("td[data-label=Run] a")
    for place, step in [("view=queue", "Next"), ("view=runs&state=pending", "More")]:
        go(page, place)
        expect(names).to_have_text([f"w{number}" for number in range(25)])
        page.get_by_role("link", name=step).click()
        expect(names).to_have_text([f"w{number}" for number in range(25, 30)])
    page.select_option("select", "")
    for words, found in [("W17", ["w17"]), ("anna", ["done"]), ("owner=ann w9", ["w9"])]:
        page.get_by_role("searchbox").fill(words)
        expect(names).to_have_text(found)


def test_the_queue_is_in_order_and_gives_each_reason(site, console):
    page = console(site, "view=queue")
    expect(page.locator("main")).to_contain_text("Nothing is waiting.")
    site.detach("sleep 600", "--name", "sweep", "--array", "1-3")
    eventually(lambda: site.json("show", "sweep")["state"] == "running")
    site.detach("true", "--name", "urgent", "--priority", 5)
    site.detach("true", "--name", "report", "--after", "sweep")
    expect(column(page, "In line", "Run").get_by_role("link")).to_have_text(["urgent", "sweep"])
    expect(column(page, "In line", "Waited")).to_have_text([re.compile(r"\d m?s")] * 2)
    expect(row(page, "In line", "0 of 3 tasks")).to_contain_text("it is running 1 task; for the next")
    expect(column(page, "Not in line yet", "Why")).to_have_text(site.json("why", "report")["summary"])
    assert "not-waiting" not in page.content()


def test_every_failed_task_is_grouped_by_cause_with_its_line(site, console):
    (site.directory / "inputs").write_text("".join(f"sample-{number}\n" for number in range(1, 61)))
    script = "echo read $MUSTER_TASK; [ $MUSTER_TASK = 60 ] && kill -SEGV $$; exit $((MUSTER_TASK > 5))"
    site.try_muster("run", "--name", "sweep", "--each-line", "inputs", "--", "sh", "-c", script)
    page = console(site, "run=sweep", viewport={"width": 1000, "height": 500})
    groups = panel(page, "Failed tasks").locator(".group")
    expect(groups.locator("h3")).to_contain_text(["1 task: exit code 139", "54 tasks: exit code 1"])
    expect(groups.first).to_contain_text("sample-60")
    expect(lines(page)).to_have_text(["read 60"])
    page.get_by_role("link", name="All 54").click()
    expect(groups.last.locator("code")).to_have_text([f"sample-{number}" for number in range(6, 60)])
    page.get_by_role("link", name="task 7", exact=True).click()
    expect(lines(page)).to_have_text(["read 7"])
    expect(lines(page)).to_be_in_viewport()


def test_a_gang_shows_the_output_of_the_rank_that_failed(home, console):
    home.start_gcs()
    home.add_node("a", "--stop-grace", "1s", cpus=3)
    script = 'echo "<b>rank $RANK"; touch $RANK; [ $RANK = 2 ] || exec sleep 600; until [ -e 0 ]; do :; done; exit 3'
    run = home.detach(script, "--replicas", 3, "--memory", "64MiB")
    home.reaches(run, "failed")
    page = console(home, link=home.muster("ui", run).strip())
    expect(lines(page)).to_have_text(["<b>rank 2"])
    expect(panel(page, "Now")).to_contain_text(re.compile("exit code 3.*of the 64 MiB asked for", re.DOTALL))
    page.get_by_label("Rank").fill("0")
    expect(lines(page)).to_have_text(["<b>rank 0"])


def test_each_attempt_has_its_cause_and_its_output(site, console):
    script = "echo try $MUSTER_ATTEMPT; [ $MUSTER_ATTEMPT = 1 ] || exit 4"
    site.muster("run", "--name", "flaky", "--retries", 1, "--retry-on", "failure", "--", "sh", "-c", script)
    page = console(site, "run=flaky")
    expect(column(page, "Attempts", "Outcome")).to_have_text(["failure", "succeeded"])
    expect(row(page, "Attempts", "attempt 0")).to_contain_text("exit code 4")
    expect(lines(page)).to_have_text(["try 1"])
    page.get_by_role("link", name="attempt 0").click()
    expect(lines(page)).to_have_text(["try 0"])


def test_use_is_drawn_against_the_request(site, console):
    site.start_sleeper("--name", "idler", "--memory", "1GiB")
    page = console(site, "run=idler")
    expect(panel(page, "CPUs used")).to_contain_text("0 of 1")
    expect(panel(page, "Peak memory").locator(".amounts span")).to_have_text(["1 GiB", "512 MiB", "0 B"])


def test_a_run_whose_output_goes_to_a_file_names_the_file(site, console):
    run = site.detach("echo hello", "--output", "log-{run}.txt")
    site.reaches(run, "succeeded")
    (file,) = site.directory.glob("log-*.txt")
    expect(panel(console(site, f"run={run}"), "Output")).to_contain_text(f"It goes to the file {file.name}")


def test_output_reads_as_on_a_terminal_live_with_search_and_download(site, console):
    start = "needle\n" + "".join(f"{number}\n" for number in range(3000)) + "\x1b[1;31mred\x1b[0m plain\n 10%\r 50%"
    end = "\r\x1b[K100%\nold and long\nolder\n\x1b[2F\x1b[Jnew \x1b]0;title\x07é\n"
    (site.directory / "start").write_text(start)
    site.detach("until [ -e go ]; do sleep 0.1; done", "--name", "first")
    site.detach("cat start; until [ -e end ]; do sleep 0.1; done; cat end", "--name", "train")
    page = console(site, "run=train")
    expect(panel(page, "Output")).to_contain_text("the run has not started")
    (site.directory / "go").touch()
    expect(lines(page).last).to_have_text("50%")
    red = lines(page).get_by_text("red", exact=True)
    expect(red).to_have_css("color", "rgb(244, 112, 103)")
    expect(red).to_have_css("font-weight", "700")

    (site.directory / "draft").write_text(end)
    (site.directory / "draft").rename(site.directory / "end")
    expect(lines(page).last).to_have_text("new é")
    assert lines(page).all_inner_texts()[-4:] == ["2999", "red plain", "100%", "new é"]
    expect(panel(page, "Output")).to_contain_text("These are the last 2,000 lines")

    page.get_by_role("searchbox").fill("NEED")
    expect(lines(page)).to_have_text(["needle"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").first.click()
    saved = download.value
    assert (saved.suggested_filename, saved.path().read_bytes()) == ("train.stdout.txt", (start + end).encode())


def test_a_flood_on_stderr_hides_nothing_of_stdout_and_what_is_no_longer_kept_is_noted(home, console):
    home.start_gcs()
    home.add_node("a", "--max-run-output", "1MiB")
    run = home.detach("seq 400000 >&2; echo result")
    home.reaches(run, "succeeded")
    page = console(home, f"run={run}")
    expect(lines(page)).to_have_text(["result"])
    expect(lines(page, "stderr").last).to_have_text("400000")
    page.get_by_role("searchbox").fill("kept")
    expect(lines(page, "stderr")).to_have_text([re.compile(r"MiB is no longer kept")])
