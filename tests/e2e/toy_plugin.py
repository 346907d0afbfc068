"""A norm, a network family and a task from outside the package. `test_plugins` installs it as a plugin."""

from typing import Literal

from normlab.scores.metrics import Metric
from normlab.spec.layers import Block, Linear, Misfit, NormSlot, ReLU
from normlab.spec.lazy import nn, torch
from normlab.spec.norms import NORMS, BaseNorm
from normlab.spec.presets import PRESETS, Preset
from normlab.spec.tasks import TASKS, Regression


@NORMS.register
class LocalResponseNorm(BaseNorm):
    """AlexNet's, over neighbouring channels."""

    type: Literal["local_response_norm"] = "local_response_norm"
    size: int = 3

    def build(self, shape):
        return nn.Sequential(
            nn.Unflatten(1, (shape[0], 1)), nn.LocalResponseNorm(self.size, alpha=1), nn.Flatten(1, 2)
        )


class Gate(Block):
    """value(x) · sigmoid(gate(x)), with a norm inside it as attention has one."""

    type: str = "gate"
    width: int

    def output_shape(self, shape):
        return (self.width,)

    def parts(self, shape):
        linear = Linear(features=self.width)
        return {"value": ([linear, NormSlot()], shape), "gate": ([linear], shape)}

    def assemble(self, shape, parts):
        class Gated(nn.ModuleDict):
            def forward(self, x):
                return self["value"](x) * self["gate"](x).sigmoid()

        return Gated(parts)


@PRESETS.register
class GatedNetwork(Preset):
    """Gated layers, for a table."""

    type: Literal["gated"] = "gated"
    width: int = 16

    def expand(self, data, norm):
        if len(data.features) > 1:
            raise Misfit("gated needs a table; use convnet")
        yield from (Gate(width=self.width), ReLU(), Linear())


COVERAGE = Metric(name="coverage", label="coverage", lowest=0, highest=1, percent=True)


@TASKS.register
class Interval(Regression):
    """The median of a quantity, and the 80% interval around it."""

    type = "interval"
    metrics = (*Regression.metrics, COVERAGE)

    @classmethod
    def outputs(cls, data):
        return 3

    def training_loss(self, outputs, targets):
        return self.summed_loss(outputs, targets) / len(targets)

    def summed_loss(self, outputs, targets):
        errors = (targets[:, None] - outputs) / self.data.target_std
        quantiles = outputs.new_tensor([0.1, 0.5, 0.9])
        return torch.maximum(quantiles * errors, (quantiles - 1) * errors).sum()

    def predict(self, outputs):
        return outputs.detach()[:, 1]

    def scores(self, outputs, targets, only=None):
        is_covered = (outputs[:, 0] <= targets) & (targets <= outputs[:, 2])
        loss = float(self.summed_loss(outputs, targets)) / len(targets)
        return super().scores(outputs, targets) | {"loss": loss, "coverage": float(is_covered.float().mean())}

    def prediction_columns(self, outputs):
        low, _, high = outputs.T.tolist()
        return super().prediction_columns(outputs) | {"low": low, "high": high}
