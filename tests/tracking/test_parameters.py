"""What of a user's hyperparameters may be stored."""

import json
import stat
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.client.redaction import HIDDEN, Redactor
from normlab.tracking import track
from normlab.tracking.requests import make_request
from tests.tracking.conftest import Net

SECRET = "Zq8" * 12


def stored(parameters):
    return make_request(Redactor(), name="a", parameters=parameters, seed=None).parameters


@pytest.mark.parametrize(
    "parameters",
    [
        *(
            {name: SECRET}
            for name in ("token", "hub_token", "wandbApiKey", "AWS_SECRET_ACCESS_KEY", "db.password")
        ),
        {"logger": {"headers": [{"Authorization": SECRET}]}},
        {"credentials": {"anything": SECRET}},
        {"argv": ["train.py", "--hf-token", SECRET]},
        {f"hf_{SECRET}": 1},
        *(
            {"x": text}
            for text in (
                f"hf_{SECRET}",
                f"use sk-proj-{SECRET} here",
                f"postgresql://me:p@{SECRET}@db/runs",
                f"https://{SECRET}@example.org/repo.git",
                f"https://example.org/data?sv=1&sig={SECRET}",
                f"python train.py --api-key {SECRET} --lr 1",
                f"Logger(project='a', api_key='{SECRET}')",
                f'{{"password": "{SECRET}"}}',
                f"Bearer {SECRET}",
                f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
            )
        ),
    ],
)
def test_a_credential_is_hidden_by_its_name_or_its_form(parameters):
    written = json.dumps(stored(parameters))

    assert "Zq8" not in written
    assert HIDDEN in written


def test_what_only_sounds_like_one_is_kept():
    parameters = {
        "tokenizer": "gpt2",
        "pad_token": "<pad>",
        "eos_token_id": 2,
        "max_tokens": 512,
        "tokens": "bpe",
        "use_auth_token": True,
        "hub_token": None,
        "sort_key": "length",
        "author": "lab",
        "commit": "c1518ce" * 5 + "abcde",
        "model": "task-classification-with-a-long-name",
        "data": "s3://bucket:9000/a@b?version=3",
        "command": "train.py --tokenizer gpt2 eos_token=</s> token=None",
    }
    assert stored(parameters) == parameters


def test_no_credential_reaches_the_spool_and_only_its_owner_can_read_it(spools, monkeypatch, tmp_path):
    from transformers import TrainingArguments

    monkeypatch.setenv("WANDB_API_KEY", exported := "0123abcd" * 5)
    arguments = TrainingArguments(str(tmp_path), hub_token=SECRET, run_name=exported, seed=7, use_cpu=True)
    run = track(Net(), parameters=arguments, notes=f"with {exported}", token="the-service-token")
    run.save()
    run.finish(OSError(f"401 for https://me:{SECRET}@example.org, or the-service-token"))

    request = json.loads(next(spools.glob("*/run.json")).read_text())["request"]
    assert (request["seed"], request["parameters"]["hub_token"]) == (7, HIDDEN)
    assert request["parameters"]["lr_scheduler_type"] == "linear"
    files = [path for path in spools.glob("*/*") if path.name != "lock"]
    written = b"".join(path.read_bytes() for path in files)
    assert not [each for each in (SECRET, exported, "the-service-token") if each.encode() in written]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (spools, *spools.iterdir())} == {0o700}


def test_large_values_give_way_and_still_tell_variants_apart():
    first, second = (stored({"lr": 0.1, "vocabulary": [word] * 50_000}) for word in "ab")

    assert first["lr"] == 0.1
    assert first["vocabulary"].startswith("<250,000 bytes")
    assert first != second
    assert 1000 < len(stored({f"parameter {index}": index for index in range(10_000)})) < 10_000


def test_objects_become_text_that_is_the_same_for_each_seed():
    @dataclass
    class Config:
        data: object
        batches: object
        weights: object

    loop, batches = [], iter([1, 2])
    loop.append(loop)

    assert stored({"config": Config(object(), batches, torch.ones(2)), "loop": loop, 3: b"\xff"}) == {
        "3": r"b'\xff'",
        "config": {"data": "<object object>", "batches": "<list_iterator object>", "weights": [1, 1]},
        "loop": ["<list>"],
    }
    assert next(batches) == 1


any_text = st.text(st.characters(), max_size=300)
any_value = st.recursive(
    st.none() | st.floats() | st.integers() | st.binary() | any_text,
    lambda inner: st.lists(inner) | st.dictionaries(any_text, inner),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries((any_text | st.integers()).filter(lambda name: name != "seed"), any_value, max_size=4))
def test_any_mapping_can_be_sent(parameters):
    assert json.loads(make_request(Redactor(), name="a", parameters=parameters, seed=None).model_dump_json())
