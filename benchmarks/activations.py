"""What measuring the activations costs: a measured step against a plain one, spread over the steps between.

python -m benchmarks.activations

A tracked run chooses its own gap between two readings. One of the service's measures at most each 50th step.
"""

import argparse
import math
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.timing import interleaved_medians
from normlab.diagnosis.measuring.activations import ActivationProbe
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.measuring.recorder import STEPS_FOR_A_READING
from normlab.tracking.readings import affordable_gap

Case = tuple[nn.Module, Callable[[], Tensor]]


def llama() -> Case:
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 4}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=65, **sizes)), torch.randint(65, (12, 64))
    return model, lambda: model(tokens, labels=tokens).loss


def encoder() -> Case:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True), 4)
    return _regression(model, torch.randn(12, 64, 128))


def resnet() -> Case:
    return _regression(torchvision.models.resnet18(num_classes=10), torch.randn(8, 3, 32, 32))


def mlp() -> Case:
    hidden = [each for width in (64, 128) for each in (nn.Linear(width, 128), nn.BatchNorm1d(128), nn.ReLU())]
    return _regression(nn.Sequential(*hidden, nn.Linear(128, 10)), torch.randn(64, 64))


CASES = {
    "Llama, 4 layers of 128": llama,
    "`nn.TransformerEncoder`, the same": encoder,
    "ResNet-18 on 32×32, batch 8": resnet,
    "MLP, 2 layers of 128": mlp,
}


def _regression(model: nn.Module, x: Tensor) -> Case:
    return model, lambda: model(x).square().mean()


def row(name: str, model: nn.Module, loss: Callable[[], Tensor], rounds: int) -> str:
    optimizer, probe = (
        torch.optim.SGD(model.parameters(), lr=0, momentum=0.9),
        ActivationProbe(model, find_norms(model)),
    )
    own_seconds = math.inf

    def plain() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def measured() -> None:
        nonlocal own_seconds
        probe.start()
        plain()
        probe.stop()
        reading = probe.take()
        assert reading is not None
        reading.named(reading.values)
        own_seconds = min(own_seconds, probe.seconds)

    seconds = interleaved_medians({"plain": plain, "measured": measured}, rounds)
    added, gap = seconds["measured"] / seconds["plain"] - 1, affordable_gap(own_seconds, seconds["plain"])
    shares = f"{added / gap:.2%}, at each {gap} steps | {added / STEPS_FOR_A_READING:.2%}"
    return f"| {name} | {seconds['plain'] * 1e3:.1f} ms | {added:+.0%} | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)

    print(f"| Model | Plain step | A measured step | Tracked | At each {STEPS_FOR_A_READING} steps |")
    print("| --- | --- | --- | --- | --- |")
    for name, make in CASES.items():
        print(row(name, *make(), rounds), flush=True)


if __name__ == "__main__":
    main()
