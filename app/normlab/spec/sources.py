"""Where a run's first weights come from: chance, a pretrained model, or another run's checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from normlab.errors import Conflict, Fault, Invalid, NotFound
from normlab.spec.architecture import Architecture, is_under
from normlab.spec.base import nearest, show_shape
from normlab.spec.facts import DataFacts
from normlab.spec.layers import Conv, Linear
from normlab.spec.network import BACKBONE, Network, StartFrom
from normlab.spec.network_plan import NetworkPlan, PlannedLayer, plan_network
from normlab.spec.norms import BatchNorm, NormalizeScale, OnlineBatchNorm
from normlab.spec.short_names import shorten

_START_FROM = "network.start_from"


@dataclass(frozen=True)
class ModelFacts:
    architecture: Architecture
    has_trained_statistics: bool


@dataclass(frozen=True)
class CheckpointFacts:
    """Of the run that wrote it."""

    network: Network
    data: DataFacts


def _nothing_stored(wanted: object) -> NoReturn:
    raise NotFound(f"{wanted} is not stored here.")


@dataclass(frozen=True)
class Weights:
    """Looks up what a service has stored. Both functions raise `NotFound` or `Conflict`."""

    find_model: Callable[[str], ModelFacts] = _nothing_stored
    find_checkpoint: Callable[[StartFrom], CheckpointFacts] = _nothing_stored


NO_WEIGHTS = Weights()


@dataclass(frozen=True)
class Source:
    network: Network
    """With all that it inherits written out, so that it can be built without the run it came from."""
    model: ModelFacts | None = None
    checkpoint: CheckpointFacts | None = None

    @property
    def architecture(self) -> Architecture | None:
        return self.model.architecture if self.model else None

    def earlier_plan(self) -> NetworkPlan:
        assert self.checkpoint is not None
        return plan_network(self.checkpoint.network, self.checkpoint.data, architecture=self.architecture)

    def trained_statistics(self, plan: NetworkPlan) -> set[str]:
        """The layers whose running statistics describe some data before the first step."""
        from_model = self.model is not None and self.model.has_trained_statistics
        if self.checkpoint is None:
            return {planned.name for planned in plan.walk() if from_model}
        was_given_some = from_model or self.checkpoint.network.start_from is not None
        return {
            planned.name
            for planned in self.earlier_plan().walk()
            if isinstance(norm := planned.layer, OnlineBatchNorm)
            or (
                isinstance(norm, BatchNorm)
                and norm.track_running_stats
                and (was_given_some or not norm.frozen)
            )
        }


def find_source(network: Network, weights: Weights) -> Source:
    model = checkpoint = None
    if network.start_from is not None:
        try:
            checkpoint = weights.find_checkpoint(network.start_from)
        except (NotFound, Conflict) as error:
            raise Invalid.at(_START_FROM, str(error)) from None
        network = _inherit(network, checkpoint.network)
    if network.pretrained is not None:
        try:
            model = weights.find_model(network.pretrained)
        except NotFound as error:
            raise Invalid.at("network.pretrained", str(error)) from None
        network = _keep_own_options(_frozen_unless_given(network, model), model.architecture)
    return Source(network, model, checkpoint)


def _inherit(network: Network, earlier: Network) -> Network:
    if not (network.layers or network.preset or network.pretrained):
        given = {name: value for name, value in network if name in network.model_fields_set}
        return earlier.model_copy(update={name: value for name, value in given.items() if value is not None})
    if network.pretrained != earlier.pretrained:
        began = f"from the model {earlier.pretrained}" if earlier.pretrained else "with no pretrained model"
        raise Invalid.at(_START_FROM, f"that run began {began}; give start_from alone, to take its network")
    return network


def _frozen_unless_given(network: Network, model: ModelFacts) -> Network:
    """Frozen statistics fine-tune better than live ones: docs/fine-tuning.md has the figures."""
    is_decided = "norm" in network.model_fields_set or network.start_from is not None
    if is_decided or not (model.has_trained_statistics and model.architecture.batch_norms):
        return network
    return network.model_copy(update={"norm": BatchNorm(frozen=True)})


def _keep_own_options(network: Network, architecture: Architecture) -> Network:
    """Weights that were trained with another eps than our default would compute something else under it."""
    if not architecture.batch_norms or not isinstance(network.norm, BatchNorm):
        return network
    first, given = architecture.batch_norms[0], network.norm.model_fields_set
    own = {"eps": first.eps} | ({} if "decay" in given else {"momentum": first.momentum})
    norm = network.norm.model_copy(update={name: own[name] for name in own.keys() - given})
    return network.model_copy(update={"norm": norm})


def fresh_layers(
    plan: NetworkPlan, data: DataFacts, earlier: NetworkPlan, earlier_data: DataFacts
) -> list[str]:
    """Those that take nothing from the checkpoint: a head for other classes, and an unrelated norm."""
    outputs, earlier_outputs = (
        (each.task, each.classes, each.class_names, each.horizon) for each in (data, earlier_data)
    )
    was_scale = {planned.name: isinstance(planned.layer, NormalizeScale) for planned in earlier.walk()}
    return [
        planned.name
        for planned in plan.walk()
        if (planned.name in plan.head and outputs != earlier_outputs)
        or isinstance(planned.layer, NormalizeScale) != was_scale.get(planned.name, False)
    ]


def source_faults(source: Source, plan: NetworkPlan, data: DataFacts) -> Iterator[Fault]:
    yield from _freeze_faults(source.network, plan)
    if (
        source.checkpoint is not None
        and data.kind == "text"
        and data.class_names != source.checkpoint.data.class_names
    ):
        yield Fault(
            place=_START_FROM, message="that run knows other characters; use a text with the same ones"
        )
    elif source.checkpoint is not None and source.model is None:
        earlier = source.earlier_plan()
        fresh = fresh_layers(plan, data, earlier, source.checkpoint.data)
        now, before = (
            {planned.name: shape for planned in each.walk() if (shape := _weight_shape(planned))}
            for each in (plan, earlier)
        )
        for name in now | before:
            if name not in fresh and now.get(name) != before.get(name):
                yield Fault(
                    place=_START_FROM,
                    message=f"layer {name} has {now.get(name, 'no weights')} here, and "
                    f"{before.get(name, 'no weights')} in the checkpoint; keep that run's layers, and use "
                    f"data whose samples are {show_shape(source.checkpoint.data.features)} like its own",
                )
                return


def _weight_shape(planned: PlannedLayer) -> str | None:
    if not isinstance(layer := planned.layer, Linear | Conv):
        return (
            f"{planned.own_parameter_count:,} weights"
            if planned.own_parameter_count and not planned.is_norm
            else None
        )
    window = (layer.kernel,) * len(planned.input_shape[1:]) if isinstance(layer, Conv) else ()
    return f"weights of {show_shape((planned.output_shape[0], planned.input_shape[0], *window))}"


def _freeze_faults(network: Network, plan: NetworkPlan) -> Iterator[Fault]:
    if not network.freeze:
        return
    owners = [planned.name for planned in plan.walk() if planned.own_parameter_count]
    keys = [*owners, *(f"{name}.{kind}" for name in owners for kind in ("weight", "bias"))]
    for index, prefix in enumerate(network.freeze):
        if prefix != BACKBONE and not any(is_under(key, [prefix]) for key in keys):
            starts = list(dict.fromkeys(name.partition(".")[0] for name in owners))
            guess = nearest(prefix, [BACKBONE, *starts, *owners])
            remedy = (
                f"did you mean '{guess}'?" if guess else f"use backbone, {shorten(', '.join(starts), 200)}"
            )
            yield Fault(
                place=f"network.freeze.{index}", message=f"no key starts with '{shorten(prefix)}'; {remedy}"
            )
    if all(plan.freezes(network.freeze, f"{name}.weight") for name in owners):
        yield Fault(place="network.freeze", message="leaves no weights to train; freeze fewer")


def source_warnings(source: Source, plan: NetworkPlan, data: DataFacts) -> Iterator[Fault]:
    if source.network.freeze and source.model is None and source.checkpoint is None:
        yield Fault(
            place="network.freeze",
            message="keeps random weights as they are; start from trained ones with pretrained or start_from",
        )
    if source.checkpoint is None:
        return
    names = zip(data.feature_names, source.checkpoint.data.feature_names, strict=False)
    if changed := next(((now, before) for now, before in names if now != before), None):
        yield Fault(
            place=_START_FROM,
            message=f"the columns differ from that run's: the weights that it learned for "
            f"'{shorten(changed[1])}' will be given '{shorten(changed[0])}'",
        )
