// The small step between batch norm's two passes, where blocks have split the channels or there are ghost
// batches. `size` is the number of values in a slice, padding included.
#include "gradient_sums.cuh"
#include "moments.cuh"

KERNEL merge_moments(Index groups, Index channels, Index splits, double size, const Moments* partials,
                     float* statistics, double eps, Index correction,  //
                     float* running_mean, float* running_var, Index* batches, const Index* batches_before,
                     double momentum, Index running_correction, const float* counts) {
  const ChannelTeam team{channels};
  const Running running{running_mean, running_var, batches, batches_before, momentum, running_correction};
  double counted = 0, means = 0, variances = 0;
  team.for_each_group(partials, groups, splits, MergeMoments(), [&](Slice slice, Moments total) {
    const double count = count_of(slice.group, size, counts);
    const Normalizer normalizer = normalizer_of(count, total.exact_mean(), total.m2, eps, correction);
    Statistics<float>{statistics, channels}.write(slice, normalizer);
    if (count <= 1) return;
    counted += 1;
    means += total.exact_mean();
    variances += total.m2 / (count - running_correction);
  });
  if (counted > 0) running.move(team.channel, means / counted, variances / counted);
}

// `corrections`, of shape (groups, channels), is null where the statistics did not come from the batch.
KERNEL merge_sums(Index groups, Index channels, Index splits, double size, const GradientSums* partials,
                  const float* weight, Correction* corrections, float* weight_grad, float* bias_grad,
                  Index correction, const float* counts) {
  const ChannelTeam team{channels};
  const float gain = team.leads && weight ? weight[team.channel] : 1;
  double sum_g = 0, sum_gh = 0;
  team.for_each_group(partials, groups, splits, MergeSums(), [&](Slice slice, GradientSums sums) {
    const float count = count_of(slice.group, size, counts);
    if (corrections)
      corrections[slice.index] = batch_correction(gain * sums.r, count, sums.g, sums.gh, correction);
    sum_g += sums.g;
    sum_gh += sums.gh;
  });
  if (team.leads) {
    weight_grad[team.channel] = sum_gh;
    bias_grad[team.channel] = sum_g;
  }
}
