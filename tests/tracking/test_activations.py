"""What flows through the layers: the right values, at no cost in bits, and the faults that they show."""

import math
import pickle
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from normlab.diagnosis.measuring import attention
from normlab.diagnosis.measuring.activations import ActivationProbe
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.rules.stability import review
from normlab.tracking import readings, track
from tests.tracking.transformer import TOKENS, WIDTH, LanguageModel, loss_of, text, train

pytestmark = pytest.mark.filterwarnings("ignore::normlab.tracking.TrackingWarning")


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(readings, "LONGEST_GAP", readings.SHORTEST_GAP)


def measured(model, loss):
    probe = ActivationProbe(model, find_norms(model))
    probe.start()
    loss().backward()
    probe.stop()
    reading = probe.take()
    return reading.named(reading.values)


def test_a_norm_has_the_size_of_its_input_and_of_the_gradient_there():
    model, inputs = LanguageModel(), []

    def keep(_, args):
        args[0].retain_grad()
        inputs.append(args[0])

    model.blocks[1].norm2.register_forward_pre_hook(keep)
    layers = measured(model, partial(loss_of, model))

    (x,) = inputs
    expected = {
        "input_rms": x.square().mean().sqrt(),
        "input_max": x.abs().max(),
        "gradient_norm": x.grad.norm(),
    }
    assert layers["blocks.1.norm2"] == pytest.approx({name: each.item() for name, each in expected.items()})
    assert list(layers)[:4] == ["blocks.0.norm1", "blocks.0.attention", "blocks.0.norm2", "blocks.1.norm1"]


@pytest.mark.parametrize("seed", range(12))
def test_the_largest_logit_is_that_of_the_positions_that_attend(seed):
    torch.manual_seed(seed)
    query, key = torch.randn(3, 4, 5, 8), torch.randn(3, 2, 7, 8)
    allowed, bias, scale = torch.rand(3, 1, 5, 7) < 0.3, torch.randn(5, 7), [None, 2.0, 0.1][seed % 3]
    logits = query @ key.repeat_interleave(2, 1).mT * (scale or 8**-0.5)
    options, expected = [
        ({}, logits),
        ({"is_causal": True}, logits[..., torch.ones(5, 7, dtype=torch.bool).tril()]),
        ({"attn_mask": allowed}, logits.masked_select(allowed)),
        ({"attn_mask": bias}, logits + bias),
    ][seed % 4]

    found = attention.of_dot_product(query, key, scale=scale, enable_gqa=True, **options)
    torch.testing.assert_close(found, expected.max())


def test_a_long_sequence_is_sampled(monkeypatch):
    monkeypatch.setattr(attention, "MOST_LOGITS", 40)
    query, key = torch.randn(2, 3, 2, 10, 4)

    sampled = (query[0] @ key[0].mT / 2).where(torch.ones(10, 10).tril() > 0, -math.inf)[:, 4::5]
    torch.testing.assert_close(attention.of_dot_product(query, key, is_causal=True), sampled.max())


def test_llama_has_the_same_logits_whether_its_attention_is_fused_or_not():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=TOKENS, num_hidden_layers=2, initializer_range=0.5, **sizes)
    )
    tokens, found = text()[0], {}
    for kind in ("sdpa", "eager"):
        model.set_attn_implementation(kind)
        found[kind] = measured(model, lambda: model(tokens, labels=tokens).loss)

    assert len(found["sdpa"]) == 7
    for layer, values in found["sdpa"].items():
        assert values == pytest.approx(found["eager"][layer], rel=1e-3)


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(TOKENS, WIDTH), nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        return self.encoder(self.embedding(tokens))


def test_pytorchs_own_transformer_is_measured_from_outside():
    model, tokens = Stock(), text()[0]
    layers = measured(model, lambda: model(tokens).square().sum())

    first = model.encoder.layers[0].self_attn
    projected = functional.linear(model.embedding(tokens), first.in_proj_weight, first.in_proj_bias)
    query, key, _ = projected.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    assert list(layers)[:3] == [f"encoder.layers.0.{part}" for part in ("self_attn", "norm1", "norm2")]
    largest = (query @ key.mT).max().item() / 8**0.5
    assert layers["encoder.layers.0.self_attn"]["attention_logit_max"] == pytest.approx(largest)


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)


def checkpointed(**options):
    def change(model):
        for block in model.blocks:
            block.forward = partial(checkpoint.checkpoint, block.forward, **options)

    return change


SAVING_PRODUCTS = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Stock, under_autocast),
        (Stock, lambda model: None),
        (LanguageModel, checkpointed(use_reentrant=True)),
        (LanguageModel, checkpointed(use_reentrant=False, context_fn=SAVING_PRODUCTS)),
    ],
)
def test_no_bit_changes_in_training_or_in_the_validation_between(make, change):
    def results(start):
        change(model := make())
        outputs = []

        @torch.no_grad()
        def validate(_):
            outputs.append(model.eval()(text()[0]))
            model.train()

        train(model, run := start(model), 3, before_step=validate)
        return run, [outputs, model.state_dict(), torch.get_rng_state()]

    run, tracked = results(track)
    with run:
        ((_, layers),) = run._readings._stability.readings

    torch.testing.assert_close(tracked, results(lambda _: None)[1], rtol=0, atol=0)
    assert {name for each in layers.values() for name in each} >= {"gradient_norm", "attention_logit_max"}


def test_a_model_that_is_being_measured_pickles_without_normlab_and_ends_without_hooks():
    with track(model := LanguageModel()) as run:
        train(model, run, 1)
        assert model.norm._forward_pre_hooks
        assert b"normlab" not in pickle.dumps(model)

    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_compiled_model_is_compiled_once():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with track(model := torch.compile(LanguageModel(), backend=count, fullgraph=True)) as run:
        train(model, run, 6)

    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("part", "blamed"), [("blocks.0.mlp", "blocks.1.norm1"), ("blocks.1.mlp", "norm"), (None, None)]
)
def test_a_loss_spike_names_the_layer_that_moved_first(client, name, part, blamed):
    @torch.no_grad()
    def blow_up(step):
        if part and step == 150:
            model.get_submodule(part).weight.normal_(0, 5)

    with track(model := LanguageModel(), name) as run:
        train(model, run, 160, before_step=blow_up)

    found = [(each.code, each.layer, each.evidence["step"]) for each in run.findings]
    assert found == ([("loss_spike", blamed, 150)] if part else [])
    assert client.run(run.id).health == ("warning" if part else None)
    history = client.activations(run.id)
    sizes = history.series["input_rms"][blamed or "norm"]
    assert history.steps[:7] == [2, 10, 20, 40, 65, 90, 115]
    assert (sizes[-1] > 3 * sizes[-2]) == bool(part)


@pytest.mark.parametrize(("qk_norm", "codes"), [(False, ["growing_logits"]), (True, [])])
def test_logits_grow_at_a_high_learning_rate_unless_queries_and_keys_are_normalized(qk_norm, codes):
    with track(model := LanguageModel(qk_norm)) as run:
        train(model, run, 70, lr=1)

    assert [each.code for each in run.findings] == codes


def logits(**layers):
    steps = range(len(next(iter(layers.values()))))
    return {
        step: {name: {"attention_logit_max": each[step]} for name, each in layers.items()} for step in steps
    }


def test_the_layer_whose_logits_rose_first_is_named_and_large_ones_from_the_start_are_no_fault():
    readings = logits(pretrained=[9000, 9500, 9900, 9800], late=[1, 2, 50, 5000], early=[1, 150, 300, 600])

    (finding,) = review(range(4), [1] * 4, readings)
    assert (finding.layer, finding.evidence["since_step"], finding.evidence["layers"]) == ("early", 1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_noise_and_hard_batches_are_no_spike(seed):
    draw, floor, noise = random.Random(seed), [0.001, 0.1, 2][seed % 3], [0.02, 0.2, 0.5, 1][seed % 4]
    losses = [(floor + 2 * math.exp(-step / 200)) * draw.lognormvariate(0, noise) for step in range(5000)]
    losses[1000] = losses[3000] = losses[3001] = 50

    assert review(range(5000), losses, {}) == []


@pytest.mark.parametrize(("after", "severity"), [(0.5, "info"), (3, "warning")])
def test_a_spike_that_a_finished_run_recovered_from_only_informs(after, severity):
    losses = [0.5 + 1 / step for step in range(1, 101)] + [3] * 5 + [after] * 50

    assert [(each.code, each.severity) for each in review(range(155), losses, {})] == [
        ("loss_spike", severity)
    ]


@pytest.mark.parametrize(("lr", "codes"), [(0.3, ["did_not_learn"]), (0.01, [])])
def test_a_post_norm_transformer_that_collapsed_is_not_healthy(lr, codes):
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), *blocks, nn.Linear(WIDTH, TOKENS))
    with track(model) as run:
        train(model, run, 40, lr)
        report = run.diagnose([text() for _ in range(8)])

    assert [each.code for each in report.findings if each.severity == "error"] == codes
    assert (report.health == "healthy") == (not codes)
