"""Nothing that a reader typed, chose or ticked is lost, and nothing is queued twice. No worker runs."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import confirm, forgive, watched_page
from tests.dashboard.conftest import table_of_two_classes
from tests.support.live import LiveService
from tests.support.specs import tiny_spec

TOKEN = "a token for these tests"
TYPED = "dataset: digits  # by hand\nnetwork: {preset: mlp}\n"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("idle"), workers=0, token=TOKEN) as live:
        yield live


@pytest.fixture
def page(browser, service):
    with watched_page(browser, service.url) as opened:
        opened.request.post("/login", form={"token": TOKEN})
        yield opened


def test_a_spec_and_its_form_survive_a_reload_back_and_being_replaced(page):
    page.goto("/experiments/new")
    editor = page.get_by_label("Spec", exact=True)
    page.get_by_label("Seeds").fill("4-5")
    expect(editor).to_have_value(re.compile(r"seeds: \[4, 5\]"))
    page.get_by_role("link", name="Workers").click()
    page.go_back()
    expect(page.get_by_label("Seeds")).to_have_value("4-5")
    expect(page.get_by_label("Seeds")).to_be_enabled()

    editor.fill(TYPED)
    page.reload()
    expect(editor).to_have_value(TYPED)
    page.get_by_role("button", name="Replace the spec from the form").click()
    expect(editor).to_have_value(re.compile(r"seeds: \[4, 5\]"))
    page.get_by_role("button", name="Bring it back").click()
    expect(editor).to_have_value(TYPED)


def test_a_second_press_after_a_lost_answer_queues_nothing_but_a_later_visit_does(page, service):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    def count():
        return len(service.get("/experiments", search="pressed")["items"])

    page.goto("/experiments/new")
    page.get_by_label("Spec", exact=True).fill(f"{TYPED}name: pressed")
    page.route("**/api/v1/experiments", lose_the_answer, times=1)
    start = page.get_by_role("button", name="Start training")
    start.click()
    expect(page.locator("#toast")).to_contain_text("The service is back")
    forgive(page, "net::ERR_FAILED")
    page.reload()
    for expected in (1, 2):
        start.click()
        page.wait_for_url("/runs/*")
        assert count() == expected
        page.go_back()


def test_a_datasets_button_queues_one_comparison(page, service):
    page.goto("/datasets/digits")
    page.get_by_role("button", name="Compare norms").dblclick()
    page.wait_for_url("/experiments/*")
    (experiment,) = service.get("/experiments", search="Norms for digits")["items"]
    page.goto("about:blank")  # An open page would go on asking for what is deleted.
    service.api.delete(f"/experiments/{experiment['id']}").raise_for_status()


def test_ticks_outlast_pages_and_filters_and_stop_at_the_limit(page, service):
    first, *_, last = service.submit(tiny_spec(seeds=list(range(52))))
    page.goto("/runs")
    everything, status = page.get_by_label("Select all runs"), page.locator("#selection output")
    page.get_by_label(f"Select run {last}", exact=True).check()
    page.get_by_role("link", name="Next page").click()
    page.get_by_label(f"Select run {first}", exact=True).check()
    page.get_by_role("combobox", name="Status").select_option("queued")
    expect(page.get_by_label(f"Select run {last}", exact=True)).to_be_checked()
    expect(status).to_have_text("2 selected, 1 not in this list")
    page.get_by_role("button", name="Compare selected").click()
    page.wait_for_url(f"/compare?run={last}&run={first}")

    page.go_back()
    page.get_by_role("button", name="Clear").click()
    everything.check()
    expect(status).to_contain_text("50 selected, the most")
    page.get_by_role("link", name="Next page").click()
    expect(everything).not_to_be_checked()
    expect(page.get_by_label(f"Select run {first}", exact=True)).to_be_disabled()


def test_deleting_returns_to_the_list_as_it_was(page, service):
    service.submit(tiny_spec(name="doomed"))
    page.goto("/?search=doom&status=queued")
    page.get_by_role("link", name="doomed").click()
    confirm(page, "Delete")
    page.wait_for_url("/?search=doom&status=queued")


def test_an_upload_points_at_each_thing_in_its_way_and_keeps_the_rest(page, tmp_path):
    file, content = tmp_path / "fixed.tsv", table_of_two_classes()["buffer"]
    file.write_bytes(content.replace(b"length", b"l\xe9ngth"))
    page.goto("/datasets")
    alert, send = (
        page.locator("#upload").get_by_role("alert"),
        page.get_by_role("button", name="Upload", exact=True),
    )
    page.get_by_label("File").set_input_files(file)
    page.get_by_label("Label column").fill("kind")
    send.click()
    expect(page.get_by_label("Encoding")).to_be_focused()
    expect(alert).to_contain_text("set Encoding")

    page.get_by_label("Encoding").fill("klingon")
    send.click()
    expect(alert).to_have_text(re.compile("^Encoding: 'klingon' is not a text encoding"))
    forgive(page, "422")

    page.get_by_label("Encoding").fill("")
    page.get_by_label("Seed of the splits").fill("-1")
    page.get_by_text("More options").click()
    send.click()
    expect(page.get_by_label("Seed of the splits")).to_be_focused()

    page.get_by_label("Seed of the splits").fill("3")
    file.write_bytes(content)
    os.utime(file, (0, 1))
    send.click()
    expect(alert).to_contain_text("The file has changed")

    page.get_by_label("File").set_input_files(file)
    page.context.clear_cookies()
    send.click()
    expect(alert).to_contain_text("Your login has ended")
    forgive(page, "401")

    page.request.post("/login", form={"token": TOKEN})
    send.click()
    page.get_by_role("link", name="make a revised copy").click()
    for label, value in {"Name": "fixed-2", "Label column": "kind", "Seed of the splits": "3"}.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
