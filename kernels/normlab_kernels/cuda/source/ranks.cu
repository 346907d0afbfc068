// The two sides of each collective, when batch norm shares its statistics among ranks. What travels is
// float64 of shape (3, channels), whose first row is the count.
#include "gradient_sums.cuh"
#include "moments.cuh"

DEVICE void write_rows(double* rows, Index channels, Index channel, double count, double first,
                       double second) {
  rows[channel] = count;
  rows[channels + channel] = first;
  rows[2 * channels + channel] = second;
}

KERNEL export_moments(Index groups, Index channels, Index splits, double size, const Moments* partials,
                      double* moments, const float* counts) {
  const double count = count_of(0, size, counts);
  ChannelTeam{channels}.for_each_group(
      partials, groups, splits, MergeMoments(), [&](Slice slice, Moments total) {
        write_rows(moments, channels, slice.channel, count, total.exact_mean(), total.m2);
      });
}

KERNEL import_moments(Index channels, Index ranks, const double* moments /* (ranks, 3, channels) */,
                      float* statistics, double eps, Index correction,  //
                      float* running_mean, float* running_var, Index* batches, const Index* batches_before,
                      double momentum, Index running_correction) {
  const ChannelTeam team{channels};
  const Running running{running_mean, running_var, batches, batches_before, momentum, running_correction};
  if (!team.leads) return;

  double count = 0, mean = 0, m2 = 0;
  for (Index rank = 0; rank < ranks; ++rank) {
    const double* theirs = moments + rank * 3 * channels + team.channel;
    if (theirs[0] == 0) continue;
    const double share = theirs[0] / (count + theirs[0]), gap = theirs[channels] - mean;
    m2 += theirs[2 * channels] + gap * gap * share * count;
    mean += gap * share;
    count += theirs[0];
  }
  const Slice slice{team.channel, 0, team.channel};
  Statistics<float>{statistics, channels}.write(slice, normalizer_of(count, mean, m2, eps, correction));
  running.update(team.channel, count, mean, m2);
}

KERNEL export_sums(Index groups, Index channels, Index splits, double size, const GradientSums* partials,
                   double* sums, const float* counts) {
  const double count = count_of(0, size, counts);
  ChannelTeam{channels}.for_each_group(partials, groups, splits, MergeSums(),
                                       [&](Slice slice, GradientSums total) {
                                         write_rows(sums, channels, slice.channel, count, total.g, total.gh);
                                       });
}

KERNEL import_sums(Index channels, const double* sums, const float* statistics, const float* weight,
                   Correction* corrections, float* weight_grad, float* bias_grad, Index correction) {
  const ChannelTeam team{channels};
  if (!team.leads) return;

  const Index channel = team.channel;
  const float count = sums[channel], sum_g = sums[channels + channel], sum_gh = sums[2 * channels + channel];
  const float r = Statistics<const float>{statistics, channels}.read({channel, 0, channel}).r;
  corrections[channel] =
      batch_correction(Parameters{weight}.weight_of(channel) * r, count, sum_g, sum_gh, correction);
  weight_grad[channel] = sum_gh;
  bias_grad[channel] = sum_g;
}
