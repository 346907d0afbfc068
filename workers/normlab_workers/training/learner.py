"""The network and its optimizer: the arithmetic of one step, and the state that it changes."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from normlab.spec import Training
from normlab_workers.models.files import Tensors
from normlab_workers.models.starting import initial_network
from normlab_workers.runtime.devices import default_generator
from normlab_workers.runtime.precision import training_precision
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.optimizers import Optimizer
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import Setup


class Learner:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        spec, plan, manifest, device = setup.spec, setup.plan, setup.dataset.manifest, setup.device
        self.training, self.loss = spec.training, setup.task.training_loss
        self._device, self._ranks = device, ranks
        (seed,) = spec.seeds
        torch.default_generator.manual_seed(seed)
        self._model = initial_network(spec.network, plan, manifest, setup.first_weights, device)
        self.parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self.optimizer = Optimizer.of(self._model, plan, spec.training.optimizer)
        # Every rank starts from the same weights, and then draws its own dropout masks.
        self._generator = default_generator(device)
        self._generator.manual_seed(int(np.random.SeedSequence([seed, ranks.rank]).generate_state(1)[0]))
        half = spec.training.precision == "bfloat16"
        self._autocast = torch.autocast(device.type, torch.bfloat16) if half else nullcontext()
        self._halted = None if reads_each_loss(device) else torch.zeros((), device=device)

    @property
    def model(self) -> nn.Module:
        return self._model

    def differentiate(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """This rank's outputs, and the loss over all ranks: a tensor where reading it would stall a GPU."""
        if not (model := self.model).training:
            model.train()
        for parameter in self.parameters:
            parameter.grad = None
        with training_precision(self._device):
            with self._autocast:
                outputs = model(batch.inputs)
                loss = self.loss(outputs, batch.targets)
            loss = self._ranks.backward(loss, len(batch.targets) / batch.samples, self.parameters)
        if self._halted is None:
            return outputs, loss.item()
        # The host learns of a divergence some steps late. The weights wait for it as they were.
        self._halted.masked_fill_(~loss.isfinite(), 1)
        return outputs, loss

    def update(self, lr: float) -> None:
        clip_gradients(self.parameters, self.training)
        self.optimizer.step(lr, self._halted)

    def state(self) -> dict[str, Tensors]:
        """Buffers and random states have a row for each rank."""
        own = {**dict(self.model.named_buffers()), _RANDOM_STATE: self._generator.get_state()}
        return {
            "parameters": dict(self.model.named_parameters()),
            "optimizer": self.optimizer.state(),
            "ranks": {key: self._ranks.gather(tensor) for key, tensor in own.items()},
        }

    @torch.no_grad()
    def load_state(self, sections: Mapping[str, Tensors]) -> None:
        own = {key: rows[self._ranks.rank].clone() for key, rows in sections["ranks"].items()}
        random_state = own.pop(_RANDOM_STATE)
        # A run may resume on another kind of device, whose generator has another kind of state.
        if random_state.shape == self._generator.get_state().shape:
            self._generator.set_state(random_state)
        saved = {**sections["parameters"], **own}
        for key, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            tensor.copy_(saved[key])
        self.optimizer.load_state(sections.get("optimizer", {}))


_RANDOM_STATE = "random state"


def reads_each_loss(device: torch.device) -> bool:
    return device.type == "cpu"


def clip_gradients(parameters: Sequence[Tensor], training: Training) -> None:
    if training.clip_grad_norm is not None:
        torch.nn.utils.clip_grad_norm_(parameters, training.clip_grad_norm, foreach=True)
