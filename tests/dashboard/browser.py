"""Chromium as the tests drive it: every console error, and every request to another site, is noted."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import find_program
from tests.support.waiting import PATIENCE_SECONDS, eventually

# Without these, Chromium itself talks to the internet.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@contextmanager
def chromium():
    # The same engine without the browser's own interface, which costs more than a page does.
    program = find_program("chromium-headless-shell", package="chromium-headless-shell")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser,
    ):
        yield browser


@contextmanager
def watched_page(browser, url, **options):
    """A page that must end with no `complaints`. A test that provokes one takes it out of that list."""
    with browser.new_context(base_url=url, viewport={"width": 1360, "height": 900}, **options) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        page = context.new_page()
        page.complaints = []

        def note_console(message):
            if message.type == "error":
                page.complaints.append(message.text)

        def note_request(request):
            if not request.url.startswith((f"{url}/", "data:", "blob:")):
                page.complaints.append(f"A request left the service: {request.url}")

        page.on("console", note_console)
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        context.on("request", note_request)
        yield page
        assert page.complaints == [], page.complaints


def forgive(page, text):
    """Take out the complaints that hold `text`, once there is one."""
    eventually(
        lambda: page.title() and any(text in each for each in page.complaints), f"a complaint of {text}"
    )
    page.complaints[:] = [each for each in page.complaints if text not in each]


def chart(page, title):
    """The element of the chart with this title, once it has drawn."""
    return page.locator("[figure]").filter(has=page.get_by_role("img", name=title, exact=True))


def lines(chart):
    """What a chart holds, by the names of its lines."""
    return {line.get("name"): line for line in chart.evaluate("chart => chart.drawing.lines")}


def colours(chart):
    """Of its lines, as they are on the screen."""
    return chart.locator(".line").evaluate_all("lines => lines.map((line) => getComputedStyle(line).stroke)")


def confirm(page, action):
    page.wait_for_load_state()
    page.get_by_role("main").get_by_role("button", name=action).click()
    page.get_by_role("dialog").get_by_role("button", name=action).click()
