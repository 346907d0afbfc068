"""Predicting on a run's page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium, watched_page
from tests.predictions.test_predicting import ROW


@pytest.fixture(scope="module")
def page(service):
    with chromium() as browser, watched_page(browser, service.url) as opened:
        yield opened


def test_a_typed_row_and_a_chosen_file_show_what_the_client_gets(page, client, defaults):
    page.goto(f"/runs/{defaults.run.id}")
    shown, chooser = page.locator("#prediction"), page.locator("#predict input[type=file]")
    for column, cell in ROW.items():
        page.get_by_label(column, exact=True).fill(cell)
    page.get_by_role("button", name="Predict this row").click()
    expect(shown).to_contain_text(f"{client.predict(defaults.run.id, ROW)[0]['probability_yes']:.1%}")
    expect(page.get_by_label("income", exact=True)).to_have_value(ROW["income"])

    content = defaults.test_file.read_bytes().replace(b"L1-0", b"<i>first</i>")
    chooser.set_input_files({"name": "new.csv", "mimeType": "text/csv", "buffer": content})
    expect(shown).to_contain_text("<i>first</i>")
    expect(shown).to_contain_text(defaults.run.metric.show(defaults.run.test_score))
    with page.expect_download() as download:
        shown.get_by_role("link", name="Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 201

    chooser.set_input_files({"name": "<b>short.csv", "mimeType": "text/csv", "buffer": b"income,share\n1,2%"})
    expect(shown).to_contain_text("'city'")
    expect(shown).to_contain_text("<b>short.csv")
    page.locator("#predict-recent").get_by_role("link", name="new.csv").click()
    expect(shown).to_contain_text("200 rows")


def test_several_images_can_be_chosen_at_once(page, pictures):
    page.goto(f"/runs/{pictures.run.id}")
    files = sorted(pictures.test_file.glob("two/*"))[:3]
    page.locator("#predict input[type=file]").set_input_files(files)
    expect(page.locator("#prediction tbody tr")).to_contain_text([file.name for file in files])


def test_the_box_shows_what_it_understood_and_takes_what_it_asks_for(page, defaults):
    page.goto(f"/runs/{defaults.run.id}")
    shown, predict = page.locator("#prediction"), page.get_by_role("button", name="Predict this row")
    predict.click()
    expect(shown).to_contain_text("No prediction: the row has no values")
    page.get_by_label("income", exact=True).fill("3,750")
    predict.click()
    expect(page.locator("#understood")).to_contain_text("income 3750")

    file = {
        "name": "new.csv",
        "mimeType": "text/csv",
        "buffer": defaults.test_file.read_text().encode("cp1252"),
    }
    page.locator("#predict input[type=file]").set_input_files(file)
    expect(shown).to_contain_text("set Encoding")
    page.get_by_label("Encoding").fill("cp1252")
    page.locator("#predict input[type=file]").set_input_files(file)
    expect(shown).to_contain_text("200 rows")
