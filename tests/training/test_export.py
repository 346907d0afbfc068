"""Export on a PyTorch whose insides have changed."""

import io
import sys

import pytest
import torch
from torch import nn

from normlab_workers.models import pt2
from normlab_workers.models.export import Exporter


def assert_exports_new_weights():
    exporter, other = Exporter(nn.Linear(3, 2), (3,)), nn.Linear(3, 2)
    exporter.load(other.state_dict())
    archive = exporter.archive()
    x = torch.randn(5, 3)
    torch.testing.assert_close(torch.export.load(io.BytesIO(archive)).module()(x), other(x))


def test_this_pytorch_takes_the_fast_writer(caplog):
    assert_exports_new_weights()
    assert "slower" not in caplog.text


def test_private_caches_may_be_renamed(monkeypatch):
    export = torch.export.export

    def export_and_rename(*arguments, **options):
        program = export(*arguments, **options)
        monkeypatch.delattr(torch._subclasses.FakeTensorMode, "cache_clear")
        del next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env.fake_tensor_cache
        return program

    monkeypatch.setattr(torch.export, "export", export_and_rename)
    assert_exports_new_weights()


@pytest.mark.parametrize("change", ["a module is gone", "weights are stored in another way"])
def test_the_archive_may_change(monkeypatch, caplog, change):
    if change == "a module is gone":
        monkeypatch.setitem(sys.modules, pt2.__name__, None)
    else:
        monkeypatch.setattr(pt2, "_storage_bytes", lambda tensor: b"")
    assert_exports_new_weights()
    assert "Exports are slower with PyTorch" in caplog.text
