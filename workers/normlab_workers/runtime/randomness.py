"""PyTorch's layers draw from one generator for each device, which runs in one process must share."""

import torch


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class RandomStream:
    """Within its block, the default generator goes on from where this stream's last block left it."""

    def __init__(self, device: torch.device) -> None:
        self._generator = default_generator(device)
        self._state = self._generator.get_state()

    def __enter__(self) -> torch.Generator:
        return self._generator.set_state(self._state)

    def __exit__(self, *_: object) -> None:
        self._state = self._generator.get_state()
