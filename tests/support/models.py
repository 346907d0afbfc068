"""timm's tiny architectures, with seeded random weights in place of pretrained ones."""

from functools import cache

import safetensors.torch
import timm
import torch

from normlab.pretrained.description import ModelOptions
from normlab.pretrained.tracing import trace_architecture


@cache
def traced(architecture):
    return trace_architecture(ModelOptions(architecture=architecture))


def stand_in(architecture, **options):
    """timm's module, in eval mode, with no value in its batch norms left as it starts."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = timm.create_model(architecture, **options).eval()
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            for tensor in (norm.weight, norm.running_var):
                tensor.uniform_(0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                tensor.normal_(0, 0.1)
            norm.num_batches_tracked.fill_(10_000)
    return model


@cache
def weights_file(architecture):
    return safetensors.torch.save(stand_in(architecture).state_dict())


def upload(http, name, architecture="test_resnet", content=None, **fields):
    """As the client does it, but with the trace that this process already has."""
    data = {"name": name, "architecture": architecture, "trace": traced(architecture).model_dump_json()}
    return http.post("/models", data=data | fields, files={"file": content or weights_file(architecture)})


def fine_tuning_spec(model, steps=3, **network):
    return {
        "dataset": "digits",
        "network": {"pretrained": model, "image_size": 32, **network},
        "training": {"steps": steps, "batch_size": 8, "optimizer": "adamw"},
    }
