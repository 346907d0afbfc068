"""Finding one's way in the lists. No worker runs, so every run stays queued."""

import pytest
from playwright.sync_api import expect

from normlab.web.pages.lists import PAGE_SIZE
from tests.dashboard.browser import watched_page
from tests.support.live import LiveService
from tests.support.specs import tiny_spec

TOKEN = "a token for these tests"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("lists"), workers=0, token=TOKEN) as live:
        live.submit(tiny_spec(name="twin", seeds=[0, 1]))
        live.submit(tiny_spec(name="twin", seeds=list(range(2 * PAGE_SIZE + 1))))
        yield live


@pytest.fixture
def page(browser, service):
    with watched_page(browser, service.url) as opened:
        opened.goto(f"/login?token={TOKEN}")
        yield opened


def test_a_list_counts_its_rows_and_leads_back_a_page(page):
    pager = page.get_by_role("navigation", name="Pages")
    expect(pager).to_have_text("1–2 of 2")
    expect(page.locator("#experiments tbody th")).to_have_text(["twin #2", "twin #1"])

    page.goto("/experiments/2")
    for link, shown in [
        ("Next", "51–100"),
        ("Next", "101–101"),
        ("Previous", "51–100"),
        ("Previous", "1–50"),
    ]:
        pager.get_by_role("link", name=link).click()
        expect(pager).to_contain_text(f"{shown} of 101")


def test_a_filter_that_matches_nothing_is_shown_as_set(page):
    page.goto("/?tag=gone&dataset=lost")
    expect(page.get_by_role("combobox", name="Tag")).to_have_value("gone")
    expect(page.get_by_role("combobox", name="Dataset")).to_have_value("lost")


def test_a_paused_experiment_is_resumed(page, service):
    for run_id in (1, 2):
        service.post(f"/runs/{run_id}/pause")
    page.goto("/experiments/1")
    page.get_by_role("button", name="Resume 2 runs").click()
    expect(page.locator(".heading")).to_contain_text("2 queued")


def test_log_out_in_a_tab_whose_login_has_ended_leads_to_the_login(page):
    page.goto("/datasets")
    page.context.clear_cookies()
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Log in")
