"""The REST routes, on a service with a worker."""

import io
import json

import pandas as pd
import pytest

from normlab.web.api.predictions import LONGEST_WAIT_SECONDS
from tests.predictions.test_predicting import ROW
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.tables import loan_table


def post(service, trained, params=(), **request):
    params = {"wait": LONGEST_WAIT_SECONDS, **dict(params)}
    return service.api.post(f"/runs/{trained.run.id}/predictions", params=params, **request)


def result(service, answer):
    assert answer.json()["status"] == "succeeded", answer.text
    return service.api.get(f"/predictions/{answer.json()['id']}/result")


def test_the_data_may_be_a_form_the_body_or_json(service, defaults):
    content = defaults.test_file.read_bytes()
    form = post(
        service, defaults, files={"file": ("new.csv", content)}, data={"format": "jsonl", "ref": "last"}
    )
    body = post(service, defaults, {"ref": "last"}, content=content)
    rows = post(service, defaults, {"ref": "last"}, json=pd.read_csv(defaults.test_file).to_dict("records"))

    assert (form.status_code, form.json()["name"], form.json()["ref"]) == (201, "new.csv", "last")
    assert form.headers["location"] == f"/api/v1/predictions/{form.json()['id']}"
    assert result(service, body).headers["content-type"] == "text/csv; charset=utf-8"
    assert result(service, body).content == result(service, rows).content
    from_csv = pd.read_csv(io.BytesIO(result(service, body).content), keep_default_na=False)
    assert from_csv.to_dict("records") == [
        pytest.approx(json.loads(row)) for row in result(service, form).iter_lines()
    ]
    listed = service.get(f"/runs/{defaults.run.id}/predictions", limit=3)["items"]
    assert listed == [answer.json() for answer in (rows, body, form)]


def test_several_images_in_a_form_may_share_a_name(service, pictures):
    labels = ["two", "zero", "one"]
    files = [
        ("file", ("scan.png", min(pictures.test_file.glob(f"{each}/*")).read_bytes())) for each in labels
    ]
    preview = post(service, pictures, files=files).json()["summary"]["preview"]
    assert [(row["carried"], row["prediction"]) for row in preview] == [
        ({"file": "scan.png"}, x) for x in labels
    ]


@pytest.mark.parametrize(
    ("params", "request_", "status", "message"),
    [
        ({}, {"content": b""}, 422, "no data"),
        ({}, {"files": {"data": b"1"}}, 422, "no file"),
        ({}, {"files": {"file": b"1"}, "data": {"decimal": "dot"}}, 422, "decimal"),
        ({"label": "x"}, {"json": [ROW]}, 422, "label"),
        ({"ref": "worst"}, {"json": [ROW]}, 404, "It has: best"),
    ],
)
def test_a_wrong_request_queues_nothing(service, defaults, params, request_, status, message):
    before = service.get(f"/runs/{defaults.run.id}/predictions", limit=1)["items"]
    answer = post(service, defaults, params, **request_)
    assert (answer.status_code, message in answer.json()["detail"]) == (status, True), answer.text
    assert service.get(f"/runs/{defaults.run.id}/predictions", limit=1)["items"] == before


def test_a_failed_prediction_says_why_and_has_no_result(service, defaults):
    failed = post(service, defaults, json=[{"income": 1}]).json()
    answer = service.api.get(f"/predictions/{failed['id']}/result")
    assert (failed["status"], failed["error"]["code"], failed["attempt"]) == ("failed", "invalid", 1)
    assert (answer.status_code, "'share'" in answer.json()["detail"]) == (409, True)


def test_a_damaged_checkpoint_fails_the_prediction_at_once(service, losses):
    originals = {
        path: path.read_bytes()
        for path in service.data_dir.glob(f"files/runs/{losses.run.id}/*/*.safetensors")
    }
    try:
        for path, content in originals.items():
            path.write_bytes(content[:-4] + b"1234")
        failed = post(service, losses, json=[ROW]).json()
    finally:
        for path, content in originals.items():
            path.write_bytes(content)
    assert (failed["error"]["code"], failed["attempt"]) == ("damaged", 1)


@pytest.mark.slow
def test_small_and_large_files_are_predicted_while_every_core_trains(service, defaults):
    (run_id,) = service.submit(
        tiny_spec(ENDLESS, resources={"threads": service.get("/workers")["items"][0]["cores"]})
    )
    try:
        service.wait_until(run_id, lambda run: run["status"] == "running")
        header, _, rows = loan_table(1000, 3).partition("\n")
        large = post(service, defaults, content=f"{header}\n{rows * 25}").json()
        small = post(service, defaults, json=[ROW]).json()
        assert (large["rows_done"], small["rows_done"]) == (25_000, 1)
        assert service.get(f"/runs/{run_id}")["attempt"] == 1
    finally:
        service.api.delete(f"/runs/{run_id}")
