"""The console in a real browser, and the parts of its pages."""

from urllib.parse import urlsplit

from playwright.sync_api import Error

# Chromium drops what it is loading when it notices a link that a test has just made.
NEW_CABLE = "net::ERR_NETWORK_CHANGED"
MARKUP = "<script>document.title='owned'</script><img src=x>"


class Tabs:
    def __init__(self, browser):
        self._browser, self.errors = browser, []

    def open(self, cluster, place="", link=None, **options):
        """Each has a storage of its own. Without a `link` it is signed in with the cluster's token."""
        page = self._browser.new_context(ignore_https_errors=True, **options).new_page()
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        link = link or cluster.muster("ui").strip()
        failures = []
        page.on("requestfailed", lambda request: failures.append(request.failure))
        while True:
            try:
                page.goto(f"{link}&{place}" if place else link)
            except Error as error:
                if NEW_CABLE not in error.message:
                    raise
            if NEW_CABLE not in failures:
                return page
            failures.clear()
            page.goto("about:blank")


def go(page, place):
    page.goto(urlsplit(page.url)._replace(fragment=place).geturl())


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def row(page, title, text):
    return panel(page, title).locator("tbody tr", has_text=text)


def column(page, title, heading):
    return panel(page, title).locator(f"td[data-label='{heading}']")


def await_redraws(page):
    """The second reading begins only once the first has been drawn."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "/api/nodes" in request.url)
