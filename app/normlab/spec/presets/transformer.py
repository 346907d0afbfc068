"""The transformer: a causal language model on text, and an encoder on signals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from normlab.spec.base import AnyCase, Count, ProperFraction, Shape
from normlab.spec.facts import DataFacts
from normlab.spec.layers import GELU, BaseLayer, Block, Conv, Dropout, GlobalAvgPool, Linear, Misfit, NormSlot
from normlab.spec.lazy import Module, modules, nn
from normlab.spec.norms import BaseNorm, DynamicTanh, LayerNorm
from normlab.spec.presets.base import PRESETS, Preset, checkpoint_to_keep
from normlab.spec.training import AdamW

Parts = Mapping[str, tuple[Sequence[BaseLayer], Shape]]
_MLP_RATIO = 4
TRANSFORMER_OPTIMIZER = AdamW(lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, norm_weight_decay=0)


@PRESETS.register
class Transformer(Preset):
    """A causal language model over a text's characters, or an encoder with a global average on signals.

    Its norms work on each token. Unless `network.norm` is given, they are `layer_norm`.
    """

    default_norm = LayerNorm()

    type: Literal["transformer"] = "transformer"
    depth: Annotated[Count, Field(le=1000)] = 4
    """Blocks, each with attention and an MLP."""
    width: Annotated[Count, Field(le=100_000)] = 128
    """The values of one token."""
    heads: Count = 4
    """Of the attention. They must divide the width."""
    context: Annotated[Count, Field(le=100_000)] = 64
    """The characters that a position sees. A longer signal is shortened to this many tokens by a stride."""
    placement: Annotated[Literal["pre", "post", "peri", "output"], AnyCase] = "pre"
    """Where a norm N goes around attention or the MLP, f. `pre` is x + f(N(x)), `post` is N(x + f(x)), `peri`
    is x + N(f(N(x))) and `output` is x + N(f(x)). All but `post` end in one more norm."""
    qk_norm: bool = False
    """Whether each head's queries and keys go through the norm too."""
    init: Annotated[Literal["gpt2", "xavier"], AnyCase] = "gpt2"
    """The first weights. GPT-2's are small, so each block starts out close to doing nothing. `xavier` is the
    first transformer's, with which post-norm needs a warm-up."""
    dropout: ProperFraction = 0.0
    """The probability of dropout on the output of attention and of the MLP."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            divisor = math.gcd(self.width, self.heads)
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}; use {divisor}")
        return self

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        if data.kind == "text":
            # Dynamic tanh does not enlarge small embeddings as a norm does, and would not learn.
            init = "xavier" if isinstance(norm, DynamicTanh) else self.init
            yield Embedding(name="embedding", preset=self, vocabulary=data.classes, init=init)
            yield Encoder(name="encoder", preset=self, causal=True)
            yield TokenHead(name="head", vocabulary=data.classes)
        elif data.is_sequence:
            stride = math.ceil(data.features[1] / self.context)
            yield Conv(name="embedding", channels=self.width, kernel=2 * stride + 1, stride=stride)
            yield Encoder(name="encoder", preset=self, causal=False)
            yield from (GlobalAvgPool(name="pool"), Linear(name="head"))
        else:
            raise Misfit(
                f"transformer needs a sequence, and the data is {data.described}; use {data.usual_preset}"
            )

    def default_training(self, data: DataFacts) -> dict[str, object]:
        """nanoGPT's, for a run on the CPU."""
        usual = {
            "optimizer": TRANSFORMER_OPTIMIZER,
            "warmup_steps": 100,
            "final_lr_factor": 0.1,
            "clip_grad_norm": 1.0,
            "keep": checkpoint_to_keep(data),
        }
        return usual | (
            {"batch_size": 12, "steps": 2000} if data.kind == "text" else {"batch_size": 16, "steps": 1000}
        )


class Embedding(BaseLayer):
    """A learned vector for each character, plus one for each position."""

    type: Literal["embedding"] = "embedding"
    preset: Transformer
    vocabulary: int
    init: str

    def output_shape(self, shape: Shape) -> Shape:
        return self.preset.width, self.preset.context

    def parameter_count(self, shape: Shape) -> int:
        return (self.vocabulary + self.preset.context) * self.preset.width

    def build(self, shape: Shape) -> Module:
        return modules.TokenEmbedding(self.vocabulary, self.preset.width, self.preset.context, self.init)


class TokenHead(BaseLayer):
    """The logits of the next character, at each position."""

    kept_outputs = 2

    type: Literal["token_head"] = "token_head"
    vocabulary: int

    def output_shape(self, shape: Shape) -> Shape:
        return self.vocabulary, shape[1]

    def parameter_count(self, shape: Shape) -> int:
        return shape[0] * self.vocabulary

    def multiply_adds(self, shape: Shape) -> int:
        return self.parameter_count(shape) * shape[1]

    def build(self, shape: Shape) -> Module:
        return modules.TokenHead(shape[0], self.vocabulary, bias=False)


class Encoder(Block):
    type: Literal["encoder"] = "encoder"
    preset: Transformer
    causal: bool

    def rows(self, shape: Shape) -> int:
        return shape[1]

    def parts(self, shape: Shape) -> Parts:
        preset, (width, length) = self.preset, shape
        attention = [Attention(preset=preset, causal=self.causal, length=length)]
        mlp = [Linear(features=_MLP_RATIO * width, bias=False), GELU(), Linear(features=width, bias=False)]
        dropout = [Dropout(p=preset.dropout)] if preset.dropout else []
        sublayers = [
            Sublayer(name=f"{name}_{index}", placement=preset.placement, body=[*body, *dropout])
            for index in range(preset.depth)
            for name, body in (("attention", attention), ("mlp", mlp))
        ]
        return {"layers": (sublayers, (width,)), "final": (_slot(preset.placement != "post"), (width,))}

    def assemble(self, shape: Shape, parts: Mapping[str, "nn.Sequential"]) -> Module:
        return modules.Encoder(
            parts["layers"], parts["final"], self.preset.init, adds_positions=not self.causal
        )


class Sublayer(Block):
    type: Literal["sublayer"] = "sublayer"
    placement: str
    body: list[BaseLayer]

    def parts(self, shape: Shape) -> Parts:
        return {
            "pre": (_slot(self.placement in ("pre", "peri")), shape),
            "body": (self.body, shape),
            "output": (_slot(self.placement in ("peri", "output")), shape),
            "post": (_slot(self.placement == "post"), shape),
        }

    def assemble(self, shape: Shape, parts: Mapping[str, "nn.Sequential"]) -> Module:
        return modules.Sublayer(**parts)


class Attention(Block):
    kept_outputs = 5  # Queries, keys and values, their result, and its projection.

    type: Literal["attention"] = "attention"
    preset: Transformer
    causal: bool
    length: int

    def rows(self, shape: Shape) -> int:
        return self.preset.heads

    def parameter_count(self, shape: Shape) -> int:
        return 4 * shape[0] ** 2

    def multiply_adds(self, shape: Shape) -> int:
        return self.parameter_count(shape) + 2 * self.length * shape[0]

    def parts(self, shape: Shape) -> Parts:
        norm = _slot(self.preset.qk_norm), (shape[0] // self.preset.heads,)
        return {"query_norm": norm, "key_norm": norm}

    def assemble(self, shape: Shape, parts: Mapping[str, "nn.Sequential"]) -> Module:
        return modules.Attention(
            shape[0], self.preset.heads, self.causal, parts["query_norm"], parts["key_norm"]
        )


def _slot(is_filled: bool) -> list[BaseLayer]:
    return [NormSlot()] if is_filled else []
