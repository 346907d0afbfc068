"""Group norm and instance norm: the steps between the passes over channels, which batch norm has too.

Each sample is a group of parts, and `group_channels` neighbours share their statistics. These steps get whole
samples, and write a value for each channel, so the passes around them need not know.
"""

import math

from normlab_kernels.cpu.backward import SUM_ROWS
from normlab_kernels.cpu.forward import MOMENT_ROWS
from normlab_kernels.cpu.memory import load_one, present, store_one
from normlab_kernels.cpu.strips import Job, group_values


def statistics(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    channels = job.channels
    for sample in range(first_part // job.splits, end_part // job.splits):
        parts = range(sample * job.splits, (sample + 1) * job.splits)
        for first in range(first_channel, end_channel, job.group_channels):
            count, total, m2 = 0.0, 0.0, 0.0
            for part in parts:
                at = part * MOMENT_ROWS * channels + first
                for index in range(at, at + job.group_channels):
                    count += load_one(job.partials, index)
                    total += load_one(job.partials, index) * load_one(job.partials, index + channels)
            mean = total / max(count, 1.0)
            for part in parts:
                at = part * MOMENT_ROWS * channels + first
                for index in range(at, at + job.group_channels):
                    gap = load_one(job.partials, index + channels) - mean
                    m2 += (
                        load_one(job.partials, index + 2 * channels)
                        + load_one(job.partials, index) * gap * gap
                    )
            r = math.sqrt(count / (m2 + job.eps * count)) if count > 1 else 0.0
            at = sample * 3 * channels + first
            for index in range(at, at + job.group_channels):
                store_one(job.statistics, index, mean)
                store_one(job.statistics, index + channels, r)
                store_one(job.statistics, index + 2 * channels, mean - load_one(job.statistics, index))


def coupling(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    channels = job.channels
    for sample in range(first_part // job.splits, end_part // job.splits):
        share = -1 / max(group_values(job, sample) * job.group_channels, 1)
        for first in range(first_channel, end_channel, job.group_channels):
            sum_q, sum_qh = 0.0, 0.0
            for part in range(sample * job.splits, (sample + 1) * job.splits):
                for channel in range(first, first + job.group_channels):
                    weight = load_one(job.weight, channel) if present(job.weight) else 1.0
                    sum_q += weight * load_one(job.partials, part * SUM_ROWS * channels + channel)
                    sum_qh += weight * load_one(job.partials, (part * SUM_ROWS + 1) * channels + channel)
            scale = share * load_one(job.statistics, (sample * 3 + 1) * channels + first)
            at = sample * 2 * channels + first
            for index in range(at, at + job.group_channels):
                store_one(job.coupling, index, scale * sum_qh)
                store_one(job.coupling, index + channels, scale * sum_q)
