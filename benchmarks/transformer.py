"""nanoGPT's run through a real `normlab serve`, recording included, beside a plain loop of the same model.

    python -m benchmarks.transformer TEXT [--steps 300] [--trials 3]

It also gives the peak memory of the process that trains, on 10 MB and on 100 MB of that text repeated.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.timing import CORES
from normlab import Client
from tests.support.live import LiveService

DEPTH, WIDTH, HEADS, CONTEXT, BATCH = 4, 128, 4, 64, 12
NORMS = {"layer_norm": nn.LayerNorm, "rms_norm": nn.RMSNorm}
CASES = [("layer_norm", False), ("rms_norm", True)]


class Block(nn.Module):
    def __init__(self, norm, qk_norm: bool) -> None:
        super().__init__()
        self.norm, self.qkv = norm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.query_norm, self.key_norm = ((norm if qk_norm else nn.Identity)(WIDTH // HEADS) for _ in "qk")
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        wide, narrow = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(norm(WIDTH), wide, nn.GELU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).split(WIDTH, 2)
        q, k, v = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in parts)
        y = functional.scaled_dot_product_attention(self.query_norm(q), self.key_norm(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def plain(text: Path, norm: str, qk_norm: bool, steps: int) -> tuple[float, int]:
    """Samples a second, and the number of parameters."""
    torch.set_num_threads(CORES)
    characters, ids = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)
    windows = torch.from_numpy(ids).unfold(0, CONTEXT + 1, 1)
    tokens, positions = nn.Embedding(len(characters), WIDTH), nn.Embedding(CONTEXT, WIDTH)
    blocks = (Block(NORMS[norm], qk_norm) for _ in range(DEPTH))
    body = nn.Sequential(*blocks, NORMS[norm](WIDTH), nn.Linear(WIDTH, len(characters), bias=False))
    parameters = [tokens.weight, positions.weight, *body.parameters()]
    optimizer, losses, started = torch.optim.AdamW(parameters), [], time.perf_counter()
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        logits = body(tokens(batch[:, :-1]) + positions.weight)
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        losses.append(loss.item())
    return steps * BATCH / (time.perf_counter() - started), sum(each.numel() for each in parameters)


def service(client: Client, dataset: str, norm: str, qk_norm: bool, steps: int) -> tuple[float, int]:
    network = {"preset": {"type": "transformer", "qk_norm": qk_norm}, "norm": norm}
    spec = {"dataset": dataset, "network": network, "training": {"steps": steps}}
    (run,) = client.wait(client.submit(spec).id).runs
    assert run.results is not None, run.error
    parameters = re.search(r"Training ([\d,]+) parameters", client.logs(run.id))[1]
    return run.results.samples_per_second, int(parameters.replace(",", ""))


def print_speeds(text: Path, scratch: Path, steps: int, trials: int) -> None:
    with (
        LiveService(scratch) as live,
        Client(live.url) as client,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        client.add_dataset(text, "text", task="text")
        for case in CASES:
            ratios = []
            for length in (5, *[steps] * trials):
                theirs, their_size = process.submit(plain, text, *case, length).result()
                ours, our_size = service(client, "text", *case, length)
                assert our_size == their_size, "the script trains another network"
                ratios.append(ours / theirs)
            median, spread = statistics.median(ratios[1:]), f"{min(ratios[1:]):.2f}–{max(ratios[1:]):.2f}"
            print(f"{case[0]}, qk_norm={case[1]}: {median:.2f}× the plain loop ({spread})", flush=True)


def print_memory(text: Path, scratch: Path, megabytes: int) -> None:
    corpus, content = scratch / "corpus.txt", text.read_bytes()
    corpus.write_bytes(content * round(megabytes * 1e6 / len(content)))
    with LiveService(scratch) as live, Client(live.url) as client:
        client.add_dataset(corpus, "corpus", task="text")
        service(client, "corpus", *CASES[0], 100)
        statuses = (
            Path(f"/proc/{each.pid}/status").read_text() for each in live.family("normlab_workers.process")
        )
        peak = max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses)
    print(f"{megabytes} MB of text: training peaks at {peak * 1024 / 1e6:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="in ASCII, such as Tiny Shakespeare")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--trials", type=int, default=3, help="0 measures only the memory")
    options = parser.parse_args()
    if options.trials:
        with tempfile.TemporaryDirectory() as scratch:
            print_speeds(options.text, Path(scratch), options.steps, options.trials)
    for megabytes in (10, 100):
        with tempfile.TemporaryDirectory() as scratch:
            print_memory(options.text, Path(scratch), megabytes)


if __name__ == "__main__":
    main()
