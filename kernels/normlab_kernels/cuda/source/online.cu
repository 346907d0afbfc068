// The online layer's scans. Each sample is a group, so the passes over the activations are batch norm's own,
// and only these few operations for each sample and channel run in sequence.
#include "gradient_sums.cuh"
#include "moments.cuh"

KERNEL track_statistics(Index samples, Index channels, Index splits, double positions,
                        const Moments* partials, float* statistics, float* running_mean, float* running_var,
                        Index* batches, double eps, double momentum, Index track_variance) {
  const ChannelTeam team{channels};
  const float m = momentum, decay = 1 - momentum, per_position = 1 / positions;
  float mean = team.leads ? running_mean[team.channel] : 0, var = team.leads ? running_var[team.channel] : 0;

  team.for_each_group(partials, samples, splits, MergeMoments(), [&](Slice slice, Moments sample) {
    const float gap = (sample.mean - mean) + sample.rest;
    const float spread = track_variance ? fmaf(decay * gap, gap, sample.m2 * per_position) : 0;
    // Multiplying by `decay` instead would compound its rounding, by a factor of 1/m.
    const float new_mean = fmaf(m, gap, mean), new_var = fmaf(m, spread, fmaf(-m, var, var));
    if (isfinite(new_mean) && isfinite(new_var)) {
      mean = new_mean;
      var = new_var;
    }
    Statistics<float>{statistics, channels, 2}.write(slice, {mean, rsqrtf(var + float(eps))});
  });

  if (team.leads) {
    running_mean[team.channel] = mean;
    running_var[team.channel] = var;
    if (team.channel == 0) ++*batches;
  }
}

DEVICE void add_if_finite(float& state, float sum, float per_position) {
  const float moved = fmaf(sum, per_position, state);
  if (isfinite(moved)) state = moved;
}

// q = weight·g − m·scale·h and dx = q·r − m·shift are linear in g and h, so the sums give ⟨q·h⟩ and ⟨dx⟩.
KERNEL control_gradients(Index samples, Index channels, Index splits, double positions,
                         const GradientSums* partials, const float* weight, Correction* corrections,
                         float* weight_grad, float* bias_grad, float* control_scale, float* control_shift,
                         double momentum) {
  const ChannelTeam team{channels};
  const float m = momentum, count = positions, per_position = 1 / positions;
  const float gain = team.leads ? weight[team.channel] : 0;
  float scale = team.leads ? control_scale[team.channel] : 0,
        shift = team.leads ? control_shift[team.channel] : 0;
  double sum_g = 0, sum_gh = 0;

  team.for_each_group(partials, samples, splits, MergeSums(), [&](Slice slice, GradientSums sums) {
    const float slope = m * scale, offset = m * shift;
    corrections[slice.index] = {slope * sums.r, offset};
    add_if_finite(scale, fmaf(-slope, sums.hh, gain * sums.gh), per_position);
    add_if_finite(shift, fmaf(fmaf(-slope, sums.h, gain * sums.g), sums.r, -offset * count), per_position);
    sum_g += sums.g;
    sum_gh += sums.gh;
  });

  if (team.leads) {
    control_scale[team.channel] = scale;
    control_shift[team.channel] = shift;
    weight_grad[team.channel] = sum_gh;
    bias_grad[team.channel] = sum_g;
  }
}
