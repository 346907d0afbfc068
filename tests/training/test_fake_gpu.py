"""The fake GPU refuses what a card refuses, and no more."""

import copy

import pytest
import torch
from torch import nn

from tests.support.fake_gpu import CPU, GPU, fake_gpu

REFUSED = {
    "add": lambda card, host: card + host,
    "stack a scalar": lambda card, host: torch.stack([card[0], host[0]]),
    "add into a host scalar": lambda card, host: host[0].add_(card[0]),
    "index the host by the card": lambda card, host: host[card.long()],
    "index_select by the host": lambda card, host: card.index_select(0, host.long()),
    "a module left behind": lambda card, host: nn.Linear(3, 1)(card),
    "a factory without a device": lambda card, host: card * torch.ones(3),
    "numpy": lambda card, host: (card * 2)[1:].numpy(),
    "a CPU generator": lambda card, host: torch.rand(3, device=GPU, generator=torch.Generator()),
}
ALLOWED = {
    "a host scalar": lambda card, host: card * host[0],
    "a host index": lambda card, host: card[host.long()],
    "copy": lambda card, host: card.copy_(host),
    "like": lambda card, host: torch.zeros_like(host, device=card.device) + card.new_tensor([1.0]),
    "to a tensor": lambda card, host: host.to(card),
    "deepcopy": lambda card, host: copy.deepcopy(card),
    "a moved module": lambda card, host: copy.deepcopy(nn.BatchNorm1d(1).cuda())(card[:, None]),
}
READS = [
    lambda card: card[0].item(),
    lambda card: bool(card.any()),
    lambda card: card.tolist(),
    lambda card: card.cpu(),
    lambda card: card[card > 0],
    lambda card: torch.empty(3).copy_(card),
]


@pytest.mark.parametrize("name", REFUSED)
def test_a_mix_up_fails_even_if_its_error_is_swallowed(name):
    with (
        pytest.raises(AssertionError, match="would have refused"),
        fake_gpu(),
        pytest.raises((RuntimeError, TypeError), match="cuda"),
    ):
        REFUSED[name](torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.parametrize("name", ALLOWED)
def test_what_a_card_takes_stays_on_it(name):
    with fake_gpu() as gpu:
        host = torch.ones(3)
        assert ALLOWED[name](host.to("cuda"), host).device == GPU
        assert host.device == CPU
    assert gpu.reads == []


@pytest.mark.parametrize("read", READS)
def test_each_read_is_listed_with_its_caller(read):
    with fake_gpu() as gpu:
        read(torch.ones(3, device="cuda"))
    assert [event.where for event in gpu.reads] == ["test_fake_gpu.py:<lambda>"]


def test_a_backward_pass_in_python_is_checked_too():
    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            assert gradient.is_cuda
            return gradient * torch.full((3,), 2.0)

    with (
        pytest.raises(AssertionError, match=r"test_fake_gpu\.py:backward"),
        fake_gpu(),
        pytest.raises(RuntimeError, match="same device"),
    ):
        Forgetful.apply(torch.ones(3, device="cuda", requires_grad=True)).sum().backward()
