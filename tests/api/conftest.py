import pytest

from tests.support.stores import journal_of_next_claim, queue_runs
from tests.support.stores import store as store


@pytest.fixture
def journal(api):
    """That of run 1, which the test has claimed as a worker would."""
    queue_runs(api.service)
    return journal_of_next_claim(api.service)


def assert_problem(answer, status, cause):
    assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json"), (
        answer.text
    )
    assert answer.json()["status"] == status
    assert cause in answer.json()["detail"]
