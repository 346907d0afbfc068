from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from normlab.web.api.openapi import SPEC_EXAMPLES
from tests.support.stores import queue_runs


def test_prometheus_sees_the_queue_and_the_requests(api, journal):
    queue_runs(api.service, 2)
    for run_id in (1, 2, 99):
        api.get(f"/runs/{run_id}")

    families = text_string_to_metric_families(api.get("http://localhost/metrics").text)
    samples = {
        (sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples
    }

    assert [samples["normlab_runs", status] for status in ("queued", "running", "failed")] == [2, 1, 0]
    assert samples["normlab_oldest_queued_run_seconds",] > 0
    assert [samples["normlab_request_seconds_count", "get_run", status] for status in ("200", "404")] == [
        2,
        1,
    ]


def test_the_openapi_document_is_valid_and_its_examples_work(api):
    validate(api.get("http://localhost/openapi.json").json())
    for example in SPEC_EXAMPLES.values():
        assert api.post("/experiments/validate", json=example["value"]).status_code == 200


def test_a_broken_form_gets_a_documented_answer(api):
    paths = api.get("http://localhost/openapi.json").json()["paths"]
    for path in ("/datasets", "/models"):
        answer = api.post(
            path, content=b"--x\r\n[]", headers={"Content-Type": "multipart/form-data; boundary=x"}
        )
        documented = paths[f"/api/v1{path}"]["post"]["responses"][str(answer.status_code)]
        assert (answer.status_code, [answer.headers["Content-Type"]]) == (400, list(documented["content"]))
