"""A training step on the CPU of models with layer, RMS and group norms, before and after `convert`.

    python -m benchmarks.converted [--models qwen3 vit]

Prints Markdown. A ratio above 1 means that the converted model is faster.
"""

import argparse
import copy
from collections.abc import Callable

import timm
import torch
import transformers
from torch import Tensor, nn

from benchmarks.timing import Step, interleaved_medians
from normlab_kernels import convert
from normlab_workers.runtime.memory import keep_freed_pages


def qwen3() -> tuple[str, nn.Module, Tensor]:
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32}
    config = transformers.Qwen3Config(vocab_size=512, num_attention_heads=4, num_key_value_heads=2, **sizes)
    return (
        "Qwen 3, 4 layers of width 128",
        transformers.Qwen3ForCausalLM(config),
        torch.randint(512, (12, 128)),
    )


def gpt2() -> tuple[str, nn.Module, Tensor]:
    config = transformers.GPT2Config(
        vocab_size=512, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return "GPT-2, 4 layers of width 128", transformers.GPT2LMHeadModel(config), torch.randint(512, (12, 64))


def from_timm(name: str, size: int, **options: int) -> tuple[str, nn.Module, Tensor]:
    return f"timm's {name}", timm.create_model(name, num_classes=10, **options), torch.randn(8, 3, size, size)


MODELS: dict[str, Callable[[], tuple[str, nn.Module, Tensor]]] = {
    "qwen3": qwen3,
    "gpt2": gpt2,
    "vit": lambda: from_timm("vit_tiny_patch16_224", 160, img_size=160),
    "convnext": lambda: from_timm("convnext_atto", 128),
    "resnet_gn": lambda: from_timm("resnet50_gn", 64),
}


def training_step(model: nn.Module, x: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (model(x).square().mean() if x.is_floating_point() else model(x, labels=x).loss).backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    keep_freed_pages()  # or whichever model happens to get fresh pages loses up to a fifth
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Model | Batch | As it is, ms | Converted, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in options.models:
        title, model, x = MODELS[name]()
        steps = {"before": training_step(model, x), "after": training_step(convert(copy.deepcopy(model)), x)}
        before, after = interleaved_medians(steps, options.rounds).values()
        batch = "×".join(map(str, x.shape))
        print(
            f"| {title} | {batch} | {before * 1e3:.0f} | {after * 1e3:.0f} | {before / after:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
