"""Writes a stored checkpoint as ONNX."""

import importlib.util
import traceback

from normlab.records import PredictionError
from normlab.schema.publishing import ONNX_FILE
from normlab.spec.tasks import TASKS
from normlab_workers.models.export import Exporter
from normlab_workers.models.files import new_folder
from normlab_workers.models.weights import restore_network
from normlab_workers.protocol import Exported, ExportOnnx, Outcome, PredictionFailed
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.devices import CPU, job_environment


def export(command: ExportOnnx, channel: Channel) -> Outcome:
    if importlib.util.find_spec("onnxscript") is None:
        return _failed("The worker cannot write ONNX. Install normlab's `onnx` extra there.")
    try:
        with job_environment(1, CPU, reference=True), new_folder(command.work_folder, "onnx") as folder:
            network = restore_network(command.weights)
            output = TASKS[network.manifest.task].output_name
            (folder / ONNX_FILE).write_bytes(Exporter(network.module, network.manifest.shape).onnx(output))
            return Exported(folder=folder)
    except Exception as error:
        channel.log(traceback.format_exc().rstrip())
        return _failed(f"The worker met {type(error).__name__}, and its log has the traceback.")


def _failed(message: str) -> PredictionFailed:
    return PredictionFailed(error=PredictionError(code="internal", message=message))
