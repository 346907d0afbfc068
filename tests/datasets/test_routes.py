import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from normlab.datasets.options import revised_options
from normlab.service import datasets
from tests.datasets.prepared import npz
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec

ARRAYS = npz(x=np.zeros((20, 3)), y=np.arange(20) % 2)
TABLE = "id,size,colour,note,kind\n" + "".join(
    f"{n},{n % 5}.1,{'red' if n % 2 else ''},x,{'ab'[n % 2]}\n" for n in range(20)
)


def upload(api, name, content=ARRAYS, **options):
    return api.post("/datasets", data={"name": name, **options}, files={"file": ("upload", content)})


def stored(settings):
    return {*(settings.data_dir / "files").rglob("*"), *settings.scratch_dir.rglob("*")}


def test_a_dataset_from_upload_to_deletion(api, settings):
    before = stored(settings)
    answer = upload(api, "my table", TABLE, label="Kind", ignore=["id", "note"], encoding="")
    assert (answer.status_code, answer.headers["location"]) == (201, "/api/v1/datasets/my%20table")
    dataset = answer.json()
    assert (dataset["shape"], dataset["class_counts"]) == ([2], {"a": 10, "b": 10})
    assert dataset["splits"] == {"train": 14, "val": 3, "test": 3}
    assert api.get("/datasets/my table").json() == dataset
    assert "Did you mean 'my table'?" in api.get("/datasets/My-Table").json()["detail"]
    assert upload(api, "my table").status_code == 409

    first = api.get("/datasets", params={"limit": 1}).json()
    second = api.get("/datasets", params={"limit": 1, "page_token": first["next_page_token"]}).json()
    assert (first["items"][0]["name"], second) == ("digits", {"items": [dataset], "next_page_token": None})

    a, b, *_ = api.get("/datasets/my table/preview").json()["items"]
    assert (a["label"], a["cells"][1], b["label"], b["cells"][1]) == ("a", None, "b", "red")
    assert a["cells"][0] in (0.1, 1.1, 2.1, 3.1, 4.1)

    spec = tiny_spec(dataset="my table", training={"batch_size": 4})
    experiment = api.post("/experiments", json=spec).raise_for_status().json()
    in_use = api.delete("/datasets/my table")
    assert in_use.status_code == 409
    assert in_use.json()["detail"].endswith(f"train on it first: {experiment['id']}.")
    api.delete(f"/experiments/{experiment['id']}")
    assert api.delete("/datasets/my table").status_code == 204
    assert api.get("/datasets/my table").status_code == 404
    api.delete("/trash")
    assert stored(settings) == before


def test_digits_have_a_preview_and_stay(api):
    items = api.get("/datasets/digits/preview").json()["items"]
    assert [item["label"] for item in items] == list("0123456789") * 3
    image = Image.open(io.BytesIO(base64.b64decode(items[0]["image"].partition(",")[2])))
    assert (image.size, image.getextrema()) == ((8, 8), (0, 255))
    assert api.delete("/datasets/digits").status_code == 409


def test_a_refusal_names_its_place_and_leaves_nothing(settings):
    with api_client(settings.model_copy(update={"max_unpacked_bytes": 100})) as api:
        before = stored(settings)
        refused = {
            "name": upload(api, "../up"),
            "lable": upload(api, "a", TABLE, lable="kind"),
            "encoding": upload(api, "a", TABLE, encoding="hex"),
            "label": upload(api, "a", TABLE, label="knid"),
        }
        assert [answer.json()["errors"][0]["place"] for answer in refused.values()] == list(refused)
        assert upload(api, "a").status_code == 413
        assert stored(settings) == before
        assert len(api.get("/datasets").json()["items"]) == 1


def test_one_of_two_uploads_under_one_name_wins(api, settings, monkeypatch):
    both_found_the_name_free, prepare = threading.Barrier(2, timeout=120), datasets.prepare_in_child

    def prepare_together(job):
        both_found_the_name_free.wait()
        return prepare(job)

    monkeypatch.setattr(datasets, "prepare_in_child", prepare_together)
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda seed: upload(api, "same", seed=seed), "01"))
    winner, loser = sorted(answers, key=lambda answer: answer.status_code)
    assert (winner.status_code, loser.status_code) == (201, 409)
    assert api.get("/datasets/same").json() == winner.json()
    assert len(list((settings.data_dir / "files" / "datasets").iterdir())) == 2


def test_a_decision_is_changed_without_the_file(api):
    first = upload(api, "table", TABLE, label="kind").json()
    revised = api.post("/datasets", data={"name": "revised", "like": "table", "label": "kind", "keep": "id"})
    assert (first["keeps_upload"], first["shape"], revised.json()["shape"]) == (True, [2], [3])
    assert api.get("/datasets/table").json() == first
    assert "not stored" in api.post("/datasets", data={"name": "x", "like": "digits"}).json()["detail"]
    assert "Choose a file" in api.post("/datasets", data={"name": "x"}).json()["detail"]


@pytest.mark.parametrize(
    ("changes", "revised"),
    [
        (
            {"keep": "b", "seed": None},
            {"label": "y", "task": "regression", "ignore": ["a"], "group": "g", "keep": ["b"]},
        ),
        ({"split": "random", "label": "z"}, {"ignore": ["a", "b"], "split": "random", "label": "z"}),
    ],
)
def test_a_revision_keeps_the_options_that_it_does_not_contradict(changes, revised):
    earlier = {"label": "y", "task": "regression", "ignore": ["a", "b"], "group": "g"}
    assert revised_options(earlier, changes) == revised


def test_downloaded_splits_are_the_stored_samples(api):
    rows = "".join(
        f"{n / 8},{['=a', 'b', ''][n % 3]},2024-0{1 + n % 5}-17,{'xy'[n % 2]}\n" for n in range(40)
    )
    upload(api, "table", "size,kind,day,label\n" + rows)
    splits = [
        api.get(f"/datasets/table/splits/{name}").text.splitlines() for name in ("train", "val", "test")
    ]
    assert [(lines[0], len(lines) - 1) for lines in splits] == [
        ("size,kind,day,label", n) for n in (28, 6, 6)
    ]
    assert sorted(line for lines in splits for line in lines[1:]) == sorted(rows.replace("=", "'=").split())

    arrays = np.load(io.BytesIO(api.get("/datasets/digits/splits/test").content))
    assert (arrays["x"].shape, arrays["x"].max(), sorted(set(arrays["y"]))) == (
        (270, 1, 8, 8),
        16,
        [*"0123456789"],
    )
