import runpy
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "examples/unet"


def test_the_unet_trains_with_another_norm(client, monkeypatch, tmp_path):
    monkeypatch.setenv("NORMLAB_URL", client.url)
    monkeypatch.setenv("NORMLAB_SPOOL_DIR", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["train.py", "group_norm", "0", "0.01", "--steps", "100"])
    monkeypatch.syspath_prepend(FOLDER)

    names = runpy.run_path(str(FOLDER / "train.py"))

    run = client.run(names["run"].id)
    assert run.status == "succeeded"
    assert run.score > 0.5
