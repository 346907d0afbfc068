"""Diagnoses published models, and checks each report by casting or padding the model in plain PyTorch.

python -m benchmarks.diagnosis.hub [MODEL ...]

The text is Python's own help, the photographs are scikit-learn's two, and `espeak-ng` speaks to wav2vec2.
"""

import argparse
import copy
import re
import resource
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pydoc_data.topics import topics

import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional

import normlab

Batch = dict[str, Tensor]
SAMPLES, BATCH_SIZE = 32, 4


@dataclass(frozen=True)
class Case:
    model: nn.Module
    batches: list[Batch]
    deploy: str | None = "float16"


def sentences() -> list[str]:
    found = re.findall(r"(?<=\. )[A-Z][a-z ,]{40,110}\.", " ".join(" ".join(topics.values()).split()))
    return list(dict.fromkeys(found))[:SAMPLES]


def in_batches(samples: Batch) -> list[Batch]:
    starts = range(0, len(next(iter(samples.values()))), BATCH_SIZE)
    return [{key: each[start : start + BATCH_SIZE] for key, each in samples.items()} for start in starts]


def language_model(name: str) -> Case:
    text = " ".join(sentences())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    rows = tokens[: len(tokens) // SAMPLES * SAMPLES].view(SAMPLES, -1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return Case(model, in_batches({"input_ids": rows, "labels": rows}))


def translator(name: str) -> Case:
    """The labels are its own translations in float32."""
    prompts = [f"translate English to German: {each}" for each in sentences()]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    labels = model.generate(**inputs, max_new_tokens=16)[:, 1:]
    return Case(model, in_batches({**inputs, "labels": labels.where(labels > 0, -100)}))


def sentiment(name: str) -> Case:
    verdicts = ["dull", "a joy to watch", "a waste of a good evening", "superb"]
    subjects = ["It", "The film", "Her acting", "The last hour of it", "The score", "This", "All", "The end"]
    texts = [f"{subject} is {verdict}." for subject, verdict in product(subjects, verdicts)]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Case(model, in_batches({**inputs, "labels": torch.arange(len(texts)) % 2}))


def image_classifier(name: str) -> Case:
    """Eight crops, without labels."""
    photos = torch.stack([torch.tensor(each) for each in load_sample_images().images]).permute(0, 3, 1, 2)
    crops = [photos[..., top : top + 224, left : left + 224] for top, left in product((0, 200), (100, 300))]
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Case(model, in_batches({"pixel_values": torch.cat(crops) / 127.5 - 1}))


def speech_recognizer(name: str) -> Case:
    """Four short phrases, padded with zeros as its processor does, without labels."""

    def spoken(text: str) -> Tensor:
        wav = subprocess.run(["espeak-ng", "--stdout", "-s", "150", text], capture_output=True, check=True)
        wave = torch.frombuffer(bytearray(wav.stdout[44:]), dtype=torch.int16).float()
        wave = functional.interpolate(wave[None, None], scale_factor=16_000 / 22_050, mode="linear")[0, 0]
        return (wave - wave.mean()) / wave.std()

    waves = [spoken(each) for each in ("Hello", "Good morning", "Open the door", "It is raining again")]
    padded = nn.utils.rnn.pad_sequence(waves, batch_first=True)
    return Case(
        transformers.AutoModelForCTC.from_pretrained(name), in_batches({"input_values": padded}), None
    )


CASES: dict[str, Callable[[str], Case]] = {
    "openai-community/gpt2": language_model,
    "google-t5/t5-small": translator,
    "google/flan-t5-small": translator,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": sentiment,
    "google/vit-base-patch16-224": image_classifier,
    "facebook/wav2vec2-base-960h": speech_recognizer,
}


def logits(model: nn.Module, batches: list[Batch], dtype: torch.dtype = torch.float32) -> Tensor:
    cast = [{key: x.to(dtype) if x.is_floating_point() else x for key, x in each.items()} for each in batches]
    return torch.cat([model(**each).logits.float() for each in cast])


def compared(outputs: Tensor, exact: Tensor) -> str:
    same = (outputs.argmax(-1) == exact.argmax(-1)).float().mean()
    return f"logits {(outputs - exact).norm() / exact.norm():.1%} apart, {same:.1%} of the answers the same"


def by_casting(case: Case, report: normlab.Report) -> Iterator[str]:
    exact, half = logits(case.model, case.batches), copy.deepcopy(case.model).half()
    overflowed: list[str] = []

    def watch(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            overflowed.append(name)

    for name, module in half.named_modules():
        module.register_forward_hook(partial(watch, name))
    yield f"model.half() against float32: {compared(logits(half, case.batches, torch.half), exact)}"
    yield f"Outputs that overflow, in order: {', '.join(list(dict.fromkeys(overflowed))[:3]) or 'none'}"
    if report.findings:
        repaired = logits(report.repaired(), case.batches, torch.half)
        yield f"report.repaired() against float32: {compared(repaired, exact)}"


def by_padding(case: Case) -> Iterator[str]:
    for padded in case.batches[0]["input_values"]:
        cut = padded[: padded.nonzero().max() + 1]
        alone, among = (logits(case.model, [{"input_values": each[None]}])[0] for each in (cut, padded))
        yield f"With {1 - len(cut) / len(padded):.0%} padding: {compared(among[: len(alone)], alone)}"


def cost(case: Case) -> tuple[normlab.Report, str]:
    """Of a diagnosis in float32. Memory is the rise of the peak, which holds only for the first model."""
    logits(case.model, case.batches[:1])  # The weights are read from their file on first use.
    seen: list[int] = []
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with case.model.register_forward_hook(lambda _model, _x, output: seen.append(len(output.logits))):
        report = normlab.diagnose(case.model, case.batches, progress=False)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * 1024
    weights = sum(each.nbytes for each in case.model.parameters())
    return report, (
        f"{sum(seen) / report.scores.samples:.1f} passes over {report.scores.samples} samples. "
        f"The peak memory rose by {added / 1e6:.0f} MB, and the weights are {weights / 1e6:.0f} MB."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a part of its name; all by default")
    wanted = parser.parse_args().models or [""]
    transformers.logging.disable_progress_bar()
    for name in (name for name in CASES if any(part in name for part in wanted)):
        case = CASES[name](name)
        print(f"\n## {name}", *cost(case), sep="\n\n", flush=True)
        if case.deploy:
            report = normlab.diagnose(case.model, case.batches, deploy=case.deploy, progress=False)
            print(f"\nWith deploy={case.deploy!r}:\n\n{report}\n", flush=True)
        print(*(by_casting(case, report) if case.deploy else by_padding(case)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
