import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
ROWS = 600


def labelled(name, labels):
    return f"size,{name}\n" + "".join(f"{n % 7},{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    ("name", "labels", "task"),
    [
        ("label", RANDOM.integers(40, 240, ROWS) * 2500, "regression"),
        ("rings", RANDOM.poisson(9, ROWS), "regression"),
        ("complaints", RANDOM.poisson(1.6, ROWS), "regression"),
        ("target", RANDOM.integers(18, 66, ROWS), "regression"),
        ("num_children", RANDOM.integers(0, 4, ROWS), "regression"),
        ("unitPrice", RANDOM.choice([9, 19, 49], ROWS), "regression"),
        ("stars", RANDOM.integers(1, 11, ROWS) / 2, "regression"),
        ("plan", [f"${each}" for each in RANDOM.choice([9, 19, 49], ROWS)], "regression"),
        ("label", RANDOM.integers(0, 100, 4 * ROWS), "classification"),
        ("label", np.repeat(np.arange(30), np.geomspace(200, 4, 30).astype(int)), "classification"),
        ("plant", RANDOM.integers(1, 27, ROWS), "classification"),
        ("quality", np.repeat(np.arange(3, 9), [4, 20, 250, 240, 80, 6]), "classification"),
        ("price_class", RANDOM.poisson(9, ROWS), "classification"),
        ("zip", RANDOM.choice(RANDOM.integers(10_000, 99_999, 60), ROWS), "classification"),
        ("office", [f"{each:03}" for each in 7 * RANDOM.integers(1, 70, ROWS)], "classification"),
    ],
)
def test_a_quantity_is_a_regression_and_codes_are_classes(read, name, labels, task):
    assert read(labelled(name, labels), label=name).manifest.task == task


def test_the_choice_is_stated_and_can_be_undone(read):
    content = labelled("rings", RANDOM.poisson(9, ROWS))

    assert "set `task` to classification" in read(content, label="rings").manifest.decisions[0]
    chosen = read(content, label="rings", task="classification").manifest
    assert (chosen.task, chosen.decisions) == ("classification", [])


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM.choice([200, 201, 204, 301, 302, 304, 400, 401, 403, 404, 500, 503], ROWS),
        RANDOM.integers(1, 101, 4 * ROWS),
    ],
)
def test_it_asks_where_the_numbers_cannot_tell(refusal, labels):
    assert "Set `task` to regression or classification" in refusal(labelled("result", labels), label="result")


def test_a_stray_word_does_not_turn_prices_into_classes(refusal):
    prices = [*RANDOM.integers(40, 240, ROWS) * 2500, "ask"]
    assert "'ask' in line 602" in refusal(labelled("price", prices), label="price")
