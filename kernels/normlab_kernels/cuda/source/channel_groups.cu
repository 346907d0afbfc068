// The small step between the two passes of group norm and instance norm, which are batch norm's own. Each
// sample is a group of slices, and a *set* is `size` neighbouring channels of a sample that share their
// statistics. A team serves a set, whose partial results are neighbours in memory.
#include "gradient_sums.cuh"
#include "moments.cuh"

KERNEL merge_group_moments(Index samples, Index channels, Index splits, double positions,
                           const Moments* partials, Index size, float* statistics, double eps,
                           const float* counts) {
  const ChannelTeam team{samples * channels / size};
  team.for_each_group(partials, 1, size * splits, MergeMoments(), [&](Slice set, Moments total) {
    const Index sample = set.index * size / channels, first = set.index * size % channels;
    const double count = size * count_of(sample, positions, counts);
    const Normalizer normalizer = normalizer_of(count, total.exact_mean(), total.m2, eps, 0);
    for (Index channel = first; channel < first + size; ++channel)
      Statistics<float>{statistics, channels}.write({0, sample, channel}, normalizer);
  });
}

KERNEL merge_group_sums(Index samples, Index channels, Index splits, double positions,
                        const GradientSums* partials, Index size, const float* weight,
                        Correction* corrections, const float* counts) {
  const ChannelTeam team{samples * channels / size};
  const Index first = team.channel * size, own = team.channel < team.channels ? size : 0;
  float sum_q = 0, sum_qh = 0;
  ROLLED for (Index i = threadIdx.x; i < own * splits; i += blockDim.x) {
    const float gain = Parameters{weight}.weight_of(first % channels + i / splits);
    sum_q = fmaf(gain, partials[first * splits + i].g, sum_q);
    sum_qh = fmaf(gain, partials[first * splits + i].gh, sum_qh);
  }
  ROLLED for (unsigned distance = 1; distance < blockDim.x; distance *= 2) {
    sum_q += shuffle_xor(sum_q, distance);
    sum_qh += shuffle_xor(sum_qh, distance);
  }
  ROLLED for (Index i = threadIdx.x; i < own; i += blockDim.x) {
    const float count = size * count_of(first / channels, positions, counts);
    corrections[first + i] = batch_correction(partials[first * splits].r, count, sum_q, sum_qh, 0);
  }
}
