import random

import pytest

from tests.dashboard.browser import chromium, watched_page
from tests.support.specs import tiny_spec

# As an experiment's name, a class or a swept value, it must come out as these very characters.
MARKUP = '<b>x</b> & <a href="/y">%{y}</a>'


def table_of_two_classes():
    draw = random.Random(0).gauss
    rows = [f"{draw(kind, 0.3):.3f}\t{draw(0, 1):.3f}\t{['<i>a</i>', 'b'][kind]}" for kind in [0, 1] * 60]
    content = "\n".join(["length\tnoise\tkind", *rows]).encode()
    return {"name": "two kinds.tsv", "mimeType": "text/plain", "buffer": content}


# Playwright keeps an event loop running in this thread, which other suites must not meet.
@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, service):
    with watched_page(browser, service.url) as opened:
        yield opened


@pytest.fixture
def visit(api):
    """Asks the API in this process for a page, as a browser would."""

    def get(path, status=200):
        answer = api.get(f"http://localhost{path}", headers={"Accept": "text/html"})
        assert answer.status_code == status, answer.text
        return answer

    return get


@pytest.fixture(scope="package")
def sweep(service):
    """A finished experiment, with markup in its name and in a swept value."""
    paths = {"name": [MARKUP, "plain"], "training.batch_size": [4, 32]}
    experiment = service.post("/experiments", tiny_spec(name=MARKUP, sweep=paths))
    for run in experiment["runs"]:
        service.wait_for(run["id"])
    return service.get(f"/experiments/{experiment['id']}")
