"""The multilayer perceptron."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from normlab.spec.base import Count
from normlab.spec.facts import DataFacts
from normlab.spec.layers import BaseLayer, Flatten, Misfit
from normlab.spec.norms import BaseNorm
from normlab.spec.presets.base import PRESETS, DenseHead
from normlab.spec.training import AdamW


@PRESETS.register
class MLP(DenseHead):
    """Linear, norm and activation for each hidden layer, then a linear classifier. Images are flattened."""

    type: Literal["mlp"] = "mlp"
    hidden_channels: list[Count] = Field(default=[128, 128])
    """The width of each hidden linear layer."""

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        if data.kind == "text":
            raise Misfit("mlp cannot take text; use transformer")
        if len(data.features) > 1:
            yield Flatten()
        yield from self._head(self.has_bias_before(norm))

    def default_training(self, data: DataFacts) -> dict[str, object]:
        return {"optimizer": AdamW(lr=1e-3)} if data.kind == "series" else {}
