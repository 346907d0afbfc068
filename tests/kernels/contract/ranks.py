"""The passes that ranks use, with one process playing every rank in turn."""

import torch
from hypothesis import strategies as st

from normlab_kernels import reference
from normlab_kernels.backend import BatchNormOptions, Running
from tests.kernels.contract import formulas, inputs
from tests.kernels.contract.harness import assert_identical, assert_near, away_from_relu


class Rank:
    def __init__(self, target, x, residual, weight, bias, options):
        self.backend = target.backend if x.numel() else reference
        self.x, self.weight, self.bias = (target.moved(tensor) for tensor in (x, weight, bias))
        self.residual = None if residual is None else torch.empty_like(self.x).copy_(residual)
        self.running = Running(self.weight * 0, self.weight * 0 + 1, torch.tensor(0, device=target.device))
        self.options = options

    def forward(self, moments):
        arguments = (self.x, self.residual, self.weight, self.bias, self.running, self.options, moments)
        y, statistics = self.backend.batch_norm_forward(*arguments)
        mask = y if self.residual is not None and self.options.relu else None
        self.saved = (self.x, mask, self.weight, self.bias, statistics, self.options)
        return y.cpu()

    def sums(self, grad):
        self.grad = torch.empty_like(self.x).copy_(grad)
        return self.backend.gradient_sums(self.grad, *self.saved)

    def backward(self, sums):
        return self.backend.batch_norm_backward(self.grad, *self.saved, sums)


def forward_together(ranks):
    moments = torch.stack([rank.backend.channel_moments(rank.x) for rank in ranks])
    return torch.cat([rank.forward(moments) for rank in ranks])


def ranks_holding(target, *columns):
    options = BatchNormOptions(eps=0, momentum=1.0, relu=False, batch_statistics=True)
    xs = [torch.tensor(values, dtype=torch.float32).view(-1, 1) for values in columns]
    return [Rank(target, x, None, torch.ones(1), torch.zeros(1), options) for x in xs]


class RankMergeContract:
    def test_ranks_match_one_process_on_the_whole_batch(self, target):
        def prop(draw):
            sizes = draw(
                st.lists(st.sampled_from((3, 0, 1, 20)), min_size=2, max_size=4).filter(lambda s: sum(s) > 1)
            )
            shape = (sum(sizes), draw(inputs.channel_counts), *draw(inputs.spatial_sizes))
            dtype, layout = draw(inputs.dtypes), draw(st.sampled_from(inputs.DENSE_LAYOUTS))
            bessel, relu = draw(st.sampled_from(("running", "both"))), draw(st.booleans())
            options = BatchNormOptions(1e-5, None, relu, True, correction=int(bessel == "both"))
            x, weight, bias = inputs.hard_values(draw, shape, dtype), *torch.randn(2, shape[1])
            residual = torch.randn(shape).to(dtype) if draw(st.booleans()) else None
            residuals = [None] * len(sizes) if residual is None else residual.split(sizes)
            pieces = zip(x.split(sizes), residuals, strict=True)
            ranks = [Rank(target, layout(piece), added, weight, bias, options) for piece, added in pieces]

            exact, dims = x.double().requires_grad_(), formulas.except_channels(x)
            h, r = formulas.batch_normalized(exact, options.eps, bessel)
            w, b = formulas.per_channel(weight, x), formulas.per_channel(bias, x)
            added = 0 if residual is None else residual.double()
            z, z_size = w * h + b + added, w.abs() * (h.abs() + 1) + b.abs() + abs(added)
            assert_near(forward_together(ranks), z.relu() if relu else z, z_size)
            for rank in ranks:
                assert_near(rank.running.mean.cpu(), exact.mean(dims), exact.abs().mean(dims))
                assert_near(rank.running.var.cpu(), exact.var(dims))
                assert rank.running.batches == 1

            grad = away_from_relu(torch.randn(shape).to(dtype), z, z_size)
            g = grad.double() * (z > 0) if relu else grad.double()
            sums = sum(rank.sums(piece) for rank, piece in zip(ranks, grad.split(sizes), strict=True))
            gradients = [rank.backward(sums) for rank in ranks]
            sizes_of_terms = g.abs() * (1 + h.abs())
            assert (sums[0] == x.numel() // shape[1]).all()
            assert_near(
                sums[1:].cpu(), torch.stack([g.sum(dims), (g * h).sum(dims)]), sizes_of_terms.sum(dims)
            )
            dx_size = w.abs() * r * (g.abs() + (1 + h.abs()) * sizes_of_terms.mean(dims, keepdim=True))
            assert_near(
                torch.cat([each.x for each in gradients]).cpu(), torch.autograd.grad(z, exact, g)[0], dx_size
            )
            if relu and residual is not None:
                assert_near(torch.cat([each.residual for each in gradients]).cpu(), g, 0)

        target.check(prop)

    def test_unequal_ranks(self, target):
        ranks = ranks_holding(target, [0, 2], [10])
        forward_together(ranks)
        assert [(rank.running.mean.item(), rank.running.var.item()) for rank in ranks] == [(4, 28)] * 2

    def test_a_mean_of_ten_thousand_costs_no_digits(self, target):
        ranks = ranks_holding(target, [], [10000.25, 10000.5], [], [10000.75])
        forward_together(ranks)
        assert_near(torch.cat([rank.running.var.cpu() for rank in ranks]), [0.0625] * 4)

    def test_one_value_among_all_ranks_changes_nothing(self, target):
        ranks = ranks_holding(target, [], [7])
        assert_identical(forward_together(ranks), torch.zeros(1, 1))
        assert [[buffer.item() for buffer in rank.running] for rank in ranks] == [[0, 1, 0]] * 2
