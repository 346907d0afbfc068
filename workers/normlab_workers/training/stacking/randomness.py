"""PyTorch's layers draw from one generator for each device, which the runs of a stack must share."""

import torch

from normlab_workers.runtime.devices import default_generator


class RandomStream:
    """Within its block, the default generator goes on from where this stream's last block left it."""

    def __init__(self, device: torch.device) -> None:
        self._generator = default_generator(device)
        self._state = self._generator.get_state()

    def __enter__(self) -> torch.Generator:
        return self._generator.set_state(self._state)

    def __exit__(self, *_: object) -> None:
        self._state = self._generator.get_state()
