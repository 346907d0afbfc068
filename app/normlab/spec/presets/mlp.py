"""The multilayer perceptron, and the form of it that is the default for tables."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from normlab.spec.base import Count, CountOrZero, Shape
from normlab.spec.facts import DataFacts
from normlab.spec.layers import BaseLayer, Flatten, Linear, Misfit
from normlab.spec.lazy import Module, tabular
from normlab.spec.norms import BaseNorm
from normlab.spec.presets.base import PRESETS, DenseHead
from normlab.spec.tasks import task_of
from normlab.spec.training import AdamW

PIECES = 24
# A quantity that is never negative counts as skewed once its standard deviation is this share of its mean.
SKEWED_SPREAD = 0.75
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _BATCH_SIZE = 100, 1500, 20_000, 256


@PRESETS.register
class MLP(DenseHead):
    """Linear, norm and activation for each hidden layer, then a linear classifier. Images are flattened.

    Unless `hidden_channels` or an optimizer is given, a table gets [its own defaults](tables.md#the-model).
    """

    type: Literal["mlp"] = "mlp"
    hidden_channels: list[Count] = Field(default=[128, 128])
    """The width of each hidden linear layer."""
    embedding: Annotated[CountOrZero, Field(le=1000)] = 0
    """How many learned functions of each of a table's numbers the first layer also gets."""
    members: Annotated[Count, Field(le=64)] = 1
    """Above 1, it is an ensemble whose members share the hidden layers. At most the batch size."""
    log_link: bool = False
    """Whether the layers give the logarithm of the prediction, which suits a skewed quantity."""

    def for_table(self, data: DataFacts) -> Self:
        is_skewed = data.target_min >= 0 and 0 < SKEWED_SPREAD * data.target_mean <= data.target_std
        usual = {
            "hidden_channels": [128] * 3,
            "activation": "gelu",
            "embedding": 4,
            "members": 8,
            "log_link": is_skewed,
        }
        return self.model_copy(update={name: usual[name] for name in usual.keys() - self.model_fields_set})

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        if data.kind == "text":
            raise Misfit("mlp cannot take text; use transformer")
        if self.is_for_tables and data.kind != "table":
            raise Misfit(f"embedding, members and log_link need a table, and the data is {data.described}")
        if self.log_link and not (data.target_min >= 0 and data.target_mean > 0):
            raise Misfit("log_link needs a quantity that is never negative; remove it")
        *hidden, head = self._head(self.has_bias_before(norm))
        if len(data.features) > 1:
            yield Flatten()
        if self.embedding and data.number_features:
            yield NumberEmbedding(numbers=data.number_features, size=self.embedding)
        if self.members == 1:
            yield from (*hidden, head)
        else:
            heads = Linear(features=self.members * task_of(data).outputs(data))
            yield from (ToMembers(members=self.members), *hidden, heads, FromMembers(members=self.members))
        if self.log_link:
            yield LogLink(spread=data.target_std / data.target_mean)

    def default_training(self, data: DataFacts) -> dict[str, object]:
        if not self.is_for_tables:
            return {"optimizer": AdamW(lr=1e-3)} if data.kind == "series" else {}
        epoch = data.train_rows // _BATCH_SIZE
        return {
            "optimizer": AdamW(lr=0.01, weight_decay=1, norm_weight_decay=0, betas=(0.9, 0.95)),
            "batch_size": _BATCH_SIZE,
            "steps": min(max(_EPOCHS * epoch, _FEWEST_STEPS), max(_MOST_STEPS, epoch)),
            "warmup_steps": 100,
        }

    @property
    def is_for_tables(self) -> bool:
        return bool(self.embedding or self.members > 1 or self.log_link)


class NumberEmbedding(BaseLayer):
    type: Literal["number_embedding"] = "number_embedding"
    numbers: tuple[int, ...]
    size: int

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0] + len(self.numbers) * self.size,)

    def parameter_count(self, shape: Shape) -> int:
        return len(self.numbers) * PIECES * self.size

    def multiply_adds(self, shape: Shape) -> int:
        return self.parameter_count(shape)

    def kept_values(self, shape: Shape, output: Shape) -> int:
        return len(self.numbers) * PIECES + output[0]

    def build(self, shape: Shape) -> Module:
        return tabular.NumberEmbedding(self.numbers, PIECES, self.size)


class ToMembers(BaseLayer):
    kept_outputs = 2

    type: Literal["to_members"] = "to_members"
    members: int

    def parameter_count(self, shape: Shape) -> int:
        return self.members * shape[0]

    def build(self, shape: Shape) -> Module:
        return tabular.ToMembers(self.members, shape[0])


class FromMembers(BaseLayer):
    type: Literal["from_members"] = "from_members"
    members: int

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0] // self.members,)

    def build(self, shape: Shape) -> Module:
        return tabular.FromMembers(self.members)


class LogLink(BaseLayer):
    type: Literal["log_link"] = "log_link"
    spread: float

    def build(self, shape: Shape) -> Module:
        return tabular.LogLink(self.spread)
