"""Expands presets and `norm` slots, and follows one sample's shape through the layers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pydantic import BaseModel, ConfigDict

from normlab.errors import Invalid
from normlab.limits import Limits, setting_name
from normlab.spec.architecture import Architecture, BuiltInLayer, TracedLayer, is_under
from normlab.spec.base import INT32_MAX, Shape, show_shape
from normlab.spec.facts import DataFacts
from normlab.spec.input_norms import InputNorm, input_norm_for
from normlab.spec.layers import BaseLayer, Block, Conv, Flatten, Linear, Misfit, NormSlot, Residual
from normlab.spec.network import BACKBONE, Network
from normlab.spec.norms import BaseNorm, BatchNorm, NoNorm
from normlab.spec.tasks import task_of

_PRESET = "network.preset"
_PRETRAINED = "network.pretrained"
NORM_PLACE = "network.norm"
# In evaluation, a batch's largest activation then stays in the cache, and a stop never waits long for it.
_VALUES_IN_A_BATCH, _LARGEST_BATCH = 2**21, 1024


class TooManyLayers(Invalid):
    pass


@dataclass(frozen=True, slots=True)
class PlannedLayer:
    name: str
    """The prefix of its keys in a checkpoint, such as "4" or "4.body.1"."""
    place: str
    """Where the spec asks for it."""
    options_place: str
    """Where the spec sets its options: `network.norm` for a slot."""
    layer: BaseLayer
    """Never a slot, and a linear layer has its `features`."""
    input_shape: Shape
    output_shape: Shape
    parameter_count: int
    """A block's includes its parts, as its multiply-adds do."""
    multiply_adds: int
    parts: Mapping[str, list["PlannedLayer"]] = field(default_factory=dict)
    """A block's. A residual block has a `body`, and a `shortcut` that is empty if it adds its input as is."""
    rows: int = 1
    """How many inputs of `input_shape` it gets for one sample. Its multiply-adds count them all."""

    def repeated(self, times: int) -> "PlannedLayer":
        parts = {key: [each.repeated(times) for each in part] for key, part in self.parts.items()}
        return replace(self, rows=self.rows * times, multiply_adds=self.multiply_adds * times, parts=parts)

    @property
    def children(self) -> list["PlannedLayer"]:
        return [child for part in self.parts.values() for child in part]

    @property
    def own_parameter_count(self) -> int:
        return self.parameter_count - _totals(self.children)[0]

    @property
    def key(self) -> str:
        """Its name within its own `torch.nn.Sequential`."""
        return self.name.rpartition(".")[2]

    @property
    def is_norm(self) -> bool:
        if isinstance(self.layer, BuiltInLayer):
            return self.layer.is_norm
        return isinstance(self.layer, BaseNorm) and not isinstance(self.layer, NoNorm)

    def walk(self) -> Iterator["PlannedLayer"]:
        yield self
        for child in self.children:
            yield from child.walk()


class LayerSummary(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    type: str
    depth: int
    """The residual blocks around it."""
    output_shape: list[int]
    """For one sample."""
    parameter_count: int
    """Its own: a residual block's are listed with the layers inside it."""


@dataclass(frozen=True)
class NetworkPlan:
    layers: list[PlannedLayer]
    parameter_count: int
    multiply_adds: int
    """Of the convolutions and linear layers, for one sample."""
    head: tuple[str, ...]
    """The layers whose shapes follow from the number of classes."""
    architecture: Architecture | None = None
    image_size: int | None = None
    """These two are a pretrained network's."""
    input_norm: InputNorm = "standard"
    kind: str = "image"
    """Of the data that it takes."""

    @property
    def context(self) -> int | None:
        """How many characters of a text it sees."""
        return self.layers[0].output_shape[1] if self.kind == "text" else None

    @property
    def fixed_length(self) -> int | None:
        """The only length that it takes: a series' lookback, or that of the signals if it flattens them."""
        flattens = any(isinstance(each.layer, Flatten) and each.input_shape[1:] for each in self.walk())
        is_fixed = self.kind == "series" or (self.kind == "signal" and flattens)
        return self.layers[0].input_shape[1] if is_fixed else None

    @property
    def largest_activation(self) -> int:
        """The most values that one sample has before or after any layer."""
        return max(
            each.rows * math.prod(shape)
            for each in self.walk()
            for shape in (each.input_shape, each.output_shape)
        )

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether a sample's output depends on the rest of its batch, even in eval mode."""
        return not all(getattr(planned.layer, "track_running_stats", True) for planned in self.walk())

    def evaluation_batch_size(self, training_batch_size: int) -> int:
        if self.uses_batch_statistics:  # It would score differently in batches of another size.
            return training_batch_size
        return max(training_batch_size, min(_VALUES_IN_A_BATCH // self.largest_activation, _LARGEST_BATCH))

    def freezes(self, freeze: list[str], key: str) -> bool:
        """Whether the spec's `freeze` covers the parameter with this key."""
        return is_under(key, freeze) or (BACKBONE in freeze and not is_under(key, self.head))

    def walk(self) -> Iterator[PlannedLayer]:
        """Every layer, nested ones included, in the order of the spec."""
        for layer in self.layers:
            yield from layer.walk()

    def describe(self) -> list[LayerSummary]:
        return [
            LayerSummary(
                layer=planned.name,
                type=planned.layer.type,
                depth=0 if self.architecture else planned.name.count(".") // 2,
                output_shape=list(planned.output_shape),
                parameter_count=planned.own_parameter_count,
            )
            for planned in self.walk()
        ]


def plan_network(
    network: Network, facts: DataFacts, limits: Limits | None = None, architecture: Architecture | None = None
) -> NetworkPlan:
    """Raises `Invalid` for a network that does not fit the data, or is past `limits` where they are given.

    `architecture` is that of the model that the network names as `pretrained`.
    """
    assert (architecture is None) == (network.pretrained is None)
    plan = (
        _plan_pretrained(network, facts, architecture)
        if architecture
        else _plan_layers(network, facts, limits)
    )
    _check_whole(plan, facts, limits)
    return replace(plan, input_norm=input_norm_for(network.input_norm, facts), kind=facts.kind)


def _plan_layers(network: Network, facts: DataFacts, limits: Limits | None) -> NetworkPlan:
    if side := network.image_size:
        if facts.kind != "image":
            raise Invalid.at(
                "network.image_size", f"needs images, and the data is {facts.described}; remove it"
            )
        facts = replace(facts, features=(facts.features[0], side, side))
    if facts.kind == "text" and network.context is None:
        raise Invalid.at(_PRESET, "the data is text, which needs preset: {type: transformer}")
    planner = _Planner(network, task_of(facts).outputs(facts), limits)
    if network.preset is None:
        layers = planner.sequence(network.layers or [], facts.features, "", "network.layers")
    else:
        try:
            layers = planner.sequence(network.preset.expand(facts, network.norm), facts.features, "", _PRESET)
        except Misfit as misfit:
            raise Invalid.at(_PRESET, str(misfit)) from None
    return NetworkPlan(layers, *_totals(layers), _head(layers))


def _head(layers: list[PlannedLayer]) -> tuple[str, ...]:
    """The last linear layer or convolution, and what follows it."""
    start = max((index for index, each in enumerate(layers) if each.multiply_adds), default=0)
    return tuple(inner.name for planned in layers[start:] for inner in planned.walk())


def _plan_pretrained(network: Network, facts: DataFacts, architecture: Architecture) -> NetworkPlan:
    if facts.kind != "image":
        remedy = f"use preset: {{type: {facts.usual_preset}}}"
        raise Invalid.at(_PRETRAINED, f"needs images, and the data is {facts.described}; {remedy}")
    if (channels := facts.features[0]) not in (1, 3):
        raise Invalid.at(_PRETRAINED, f"needs grey or RGB images, and these have {channels} channels")
    size = network.image_size or architecture.image_size
    if (shapes := architecture.shapes_at(size)) is None:
        closest = min(architecture.shapes, key=lambda other: (abs(other - size), -other))
        raise Invalid.at(
            "network.image_size",
            f"{architecture.name} cannot take images of {size} pixels; the nearest that fits is {closest}",
        )
    outputs = task_of(facts).outputs(facts)
    layers = [_traced(layer, architecture, shapes, network, outputs) for layer in architecture.layers]
    return NetworkPlan(layers, *_totals(layers), architecture.heads, architecture, size)


def _traced(
    traced: TracedLayer, architecture: Architecture, shapes: list[Shape], network: Network, outputs: int
) -> PlannedLayer:
    shape, output, count = shapes[traced.input], shapes[traced.output], traced.parameter_count
    match traced.role:
        case "batch_norm":
            return _fit(
                _with_own_eps(network.norm, traced, architecture), shape, traced.name, NORM_PLACE, NORM_PLACE
            )
        case "head":
            output, count = (outputs,), count * outputs
        case "parameter":
            count = math.prod(output)
    layer = BuiltInLayer(type=traced.type, is_norm=traced.role == "other_norm")
    costs = count, traced.weights_per_output * math.prod(output)
    return PlannedLayer(traced.name, _PRETRAINED, _PRETRAINED, layer, shape, output, *costs)


def _with_own_eps(norm: BaseNorm, traced: TracedLayer, architecture: Architecture) -> BaseNorm:
    """The spec holds the eps of the model's first batch norm, unless its author has changed that."""
    is_unchanged = isinstance(norm, BatchNorm) and norm.eps == architecture.batch_norms[0].eps
    return norm.model_copy(update={"eps": traced.eps}) if is_unchanged else norm


def _totals(layers: list[PlannedLayer]) -> tuple[int, int]:
    return sum(each.parameter_count for each in layers), sum(each.multiply_adds for each in layers)


def _check_whole(plan: NetworkPlan, facts: DataFacts, limits: Limits | None) -> None:
    last, outputs = plan.layers[-1], task_of(facts).outputs(facts)
    if last.output_shape != (outputs,) and facts.kind != "text":
        ending = "{type: linear}" if len(last.output_shape) == 1 else "flatten and {type: linear}"
        wanted = (
            f"{facts.classes} classes"
            if facts.classes
            else "one target"
            if outputs == 1
            else f"{outputs} values to predict"
        )
        raise Invalid.at(
            last.place,
            f"the network's output has shape {show_shape(last.output_shape)}, and the data has {wanted}; "
            f"end with {ending}",
        )
    if not plan.parameter_count:
        raise Invalid.at("network", "has no parameters to train; end with {type: linear}")
    if limits and plan.parameter_count > limits.max_parameters:
        raise Invalid.at(
            "network",
            f"has {plan.parameter_count:,} parameters, and may have {limits.max_parameters:,} "
            f"({setting_name('max_parameters')}); use narrower layers",
        )


class _Planner:
    def __init__(self, network: Network, outputs: int, limits: Limits | None) -> None:
        self._norm = network.norm
        self._outputs = outputs
        self._limits = limits
        self._count = 0

    def sequence(
        self, layers: Iterable[BaseLayer], shape: Shape, prefix: str, within: str
    ) -> list[PlannedLayer]:
        planned: dict[str, PlannedLayer] = {}
        for index, layer in enumerate(layers):
            name = prefix + (layer.name or str(index))
            place = f"{within}.{index}" if within.endswith(".layers") else within
            if name in planned:
                raise Invalid.at(place, f"{planned[name].place} is named '{layer.name}' too; rename one")
            self._count_layer(place, depth=prefix.count(".") // 2)
            if isinstance(layer, Residual):
                planned[name] = self._residual(layer, shape, name, place)
            elif isinstance(layer, Block):
                planned[name] = self._block(layer, shape, name, place)
            else:
                planned[name] = self._single(layer, shape, name, place)
            shape = planned[name].output_shape
        return list(planned.values())

    def _count_layer(self, place: str, depth: int) -> None:
        self._count += 1
        if self._limits and self._count > self._limits.max_layers:
            limit = f"{self._limits.max_layers:,} layers ({setting_name('max_layers')})"
            raise TooManyLayers.at("network", f"may have {limit}; use fewer")
        if self._limits and depth > self._limits.max_nesting:
            limit = f"{self._limits.max_nesting} deep ({setting_name('max_nesting')})"
            raise Invalid.at(place, f"residual blocks may nest {limit}; put them in a row instead")

    def _single(self, layer: BaseLayer, shape: Shape, name: str, place: str) -> PlannedLayer:
        if isinstance(layer, NormSlot):
            return _fit(self._norm, shape, name, NORM_PLACE if place == _PRESET else place, NORM_PLACE)
        if isinstance(layer, Linear) and layer.features is None:
            layer = layer.model_copy(update={"features": self._outputs})
        return _fit(layer, shape, name, place, place)

    def _block(self, block: Block, shape: Shape, name: str, place: str) -> PlannedLayer:
        own = _fit(block, shape, name, place, place)
        parts = {
            key: [
                each.repeated(block.rows(shape))
                for each in self.sequence(layers, taken, f"{name}.{key}.", place)
            ]
            for key, (layers, taken) in block.parts(shape).items()
        }
        parameter_count, multiply_adds = _totals([own, *replace(own, parts=parts).children])
        return replace(own, parts=parts, parameter_count=parameter_count, multiply_adds=multiply_adds)

    def _residual(self, block: Residual, shape: Shape, name: str, place: str) -> PlannedLayer:
        within = place if place == _PRESET else f"{place}.layers"
        body = self.sequence(block.layers, shape, f"{name}.body.", within)
        output = body[-1].output_shape
        is_same = output == shape and (len(shape) != 2 or _stride(body) == 1)
        shortcut = [] if is_same else _shortcut(block, body, f"{name}.shortcut", place)
        parts = {"body": body, "shortcut": shortcut}
        return PlannedLayer(name, place, place, block, shape, output, *_totals(body + shortcut), parts)


def _fit(layer: BaseLayer, shape: Shape, name: str, place: str, options_place: str) -> PlannedLayer:
    try:
        output = layer.output_shape(shape)
    except Misfit as misfit:
        where = f"at layer {name}, " if place in (_PRESET, NORM_PLACE) else ""
        raise Invalid.at(place, f"{where}{misfit}") from None
    if math.prod(output) > INT32_MAX:
        raise Invalid.at(place, f"one sample would grow to {show_shape(output)} values; make it smaller")
    costs = layer.parameter_count(shape), layer.multiply_adds(shape)
    return PlannedLayer(name, place, options_place, layer, shape, output, *costs)


def _shortcut(block: Residual, body: list[PlannedLayer], name: str, place: str) -> list[PlannedLayer]:
    shape, output = body[0].input_shape, body[-1].output_shape
    norms = [each for each in body if isinstance(each.layer, BaseNorm) and each.output_shape == output]
    bias = not (norms and isinstance(norms[-1].layer, BaseNorm) and norms[-1].layer.has_bias)
    projection = _projection(
        shape, output, _stride(body), bias if block.shortcut_bias is None else block.shortcut_bias
    )
    if projection is None:
        raise Invalid.at(
            place,
            f"the body turns {show_shape(shape)} into {show_shape(output)}, which no 1×1 convolution can "
            "match; keep the default padding and odd kernels in it, and flatten outside it",
        )
    copies = [replace(norm, name=f"{name}.1") for norm in norms[-1:]]
    return [_fit(projection, shape, f"{name}.0", place, place), *copies]


def _stride(layers: list[PlannedLayer]) -> int:
    return math.prod(
        getattr(each.layer, "stride", 1) * _stride(each.parts.get("body", [])) for each in layers
    )


def _projection(shape: Shape, output: Shape, body_stride: int, bias: bool) -> Linear | Conv | None:
    if len(shape) != len(output):
        return None
    if len(shape) == 1:
        return Linear(features=output[0], bias=bias)
    stride = max(math.ceil(side / target) for side, target in zip(shape[1:], output[1:], strict=True))
    if len(shape) == 2:  # It must match at every length.
        stride = body_stride
    conv = Conv(channels=output[0], kernel=1, bias=bias).model_copy(update={"stride": stride})
    return conv if conv.output_shape(shape) == output else None
