"""The model as stock operators, for PyTorch and for ONNX Runtime."""

import importlib.util
import io
import linecache
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from normlab.datasets.format import Manifest
from normlab.spec import Network, NetworkPlan
from normlab_workers.models.network import build_network
from normlab_workers.models.sequences import SequenceNetwork
from normlab_workers.runtime.failures import CannotTrain

logger = logging.getLogger(__name__)

# Tracing is most of a short run's fixed cost, and the runs of a sweep share a few networks.
# The traces to keep, for networks up to each number of parameters.
KEPT_TRACES = {4_000_000: 4, 30_000_000: 1}


def require_onnx() -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise CannotTrain(
            "checkpoints.onnx is true, but this worker cannot write ONNX. "
            "Install the extra there, with `pip install 'normlab[onnx]'`, or set it to false."
        )


class Exporter:
    """Traces the model once, and writes that graph with any weights. The model is its own from then on."""

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        model.eval().to(memory_format=torch.contiguous_format)
        example = torch.zeros(2, *input_shape)  # A batch of 1 would be taken for a constant.
        free = [0]
        if isinstance(model, SequenceNetwork):
            example = model.example()
            free += [example.dim() - 1] * model.takes_any_length
        self._program = torch.export.export(
            model, (example,), dynamic_shapes=(dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
        )
        _release_tracing_caches(self._program)
        self._program.example_inputs = None  # They would be the archive's only pickle.
        for node in self._program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It names the worker's paths.
        self._write_pt2 = _pt2_writer(self._program)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for key, tensor in self._program.state_dict.items():
            tensor.copy_(weights[key])

    def archive(self) -> bytes:
        return self._write_pt2()

    def onnx(self, output_name: str) -> bytes:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is missing.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            exported = torch.onnx.export(
                self._program, input_names=["input"], output_names=[output_name], verbose=False
            )
        assert exported is not None
        for node in exported.model.graph.all_nodes():
            node.metadata_props.clear()
        return bytes(exported.model_proto.SerializeToString())


def exporter_for(network: Network, plan: NetworkPlan, manifest: Manifest) -> Exporter:
    key = (
        network.model_dump_json(exclude={"start_from", "freeze"}),
        manifest.model_dump_json(),
        repr(plan.architecture),
    )
    most = next((most for most in KEPT_TRACES if plan.parameter_count <= most), None)
    kept = _TRACES[most]
    kept[key] = exporter = kept.pop(key, None) or Exporter(build_network(plan, manifest), manifest.shape)
    if most is None or len(kept) > KEPT_TRACES[most]:
        del kept[next(iter(kept))]  # The one that was used longest ago.
    return exporter


_TRACES: dict[int | None, dict[tuple[str, str, str], Exporter]] = defaultdict(dict)


def _pt2_writer(program: torch.export.ExportedProgram) -> Callable[[], bytes]:
    """Our own writer is faster, but relies on the archive's layout, which a new PyTorch may change."""

    def save() -> bytes:
        content = io.BytesIO()
        torch.export.save(program, content)
        return content.getvalue()

    try:
        from normlab_workers.models.pt2 import Pt2Writer  # Not at the top: it loads SymPy, in seconds.

        return Pt2Writer(program, save()).write
    except Exception as error:
        logger.warning("Exports are slower with PyTorch %s: %r", torch.__version__, error)
        return save


def _release_tracing_caches(program: torch.export.ExportedProgram) -> None:
    """PyTorch keeps a part of every trace in caches that have no limit, and a worker traces for months.

    Their names are private. Where one has changed, that cache keeps its memory and the run goes on.
    """
    linecache.clearcache()  # It holds the source that was generated for each graph.
    with suppress(Exception):
        from torch._subclasses import FakeTensorMode

        FakeTensorMode.cache_clear()
    with suppress(Exception):
        shapes = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
        for method in vars(type(shapes)).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()
        # These two close cycles through C++, which the garbage collector cannot see.
        shapes.fake_tensor_cache.clear()
        shapes.tracked_fakes.clear()
