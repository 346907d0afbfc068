"""The model as stock operators, for PyTorch and for ONNX Runtime."""

import copy
import importlib.util
import io
import logging
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from normlab_workers.training.failures import CannotTrain


def require_onnx() -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise CannotTrain(
            "checkpoints.onnx is true, but this worker cannot write ONNX. "
            "Install the extra there, with `pip install 'normlab[onnx]'`, or set it to false."
        )


class Exporter:
    """Traces the model once, and writes that graph with any of the run's weights."""

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        plain = copy.deepcopy(model).cpu().eval()
        plain.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        example = torch.zeros(2, *input_shape)  # A batch of 1 would be taken for a constant.
        self._program = torch.export.export(
            plain, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
        self._program.example_inputs = None  # They would be the archive's only pickle.
        for node in self._program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It names the worker's paths.

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for key, tensor in self._program.state_dict.items():
            tensor.copy_(weights[key])

    def archive(self) -> bytes:
        """A .pt2 file's content. Left to write the file, PyTorch fails on a full disk without saying why."""
        archive = io.BytesIO()
        torch.export.save(self._program, archive)
        return archive.getvalue()

    def onnx(self) -> bytes:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is missing.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            exported = torch.onnx.export(
                self._program, input_names=["input"], output_names=["logits"], verbose=False
            )
        assert exported is not None
        for node in exported.model.graph.all_nodes():
            node.metadata_props.clear()
        return bytes(exported.model_proto.SerializeToString())
