// What batch norm knows about one channel: how it is normalized, and its running values.
// Doubles appear here only, once for each channel and never for each value.
#pragma once

#include "team.cuh"

// h = ((x − mean) − rest)·r
struct Normalizer {
  float mean, r, rest;
};

DEVICE Normalizer normalizer_of(double count, double mean, double m2, double eps, Index correction) {
  const float r = count > 1 ? 1 / sqrt(m2 / (count - correction) + eps) : 0;
  return {float(mean), r, float(mean - float(mean))};
}

// The normalizers that a forward pass leaves for the backward pass, of shape (groups, rows, channels).
// The online layer has two rows: its mean is a float, and so has no rest.
template <class Float>
struct Statistics {
  Float* values;
  Index channels, rows = 3;

  DEVICE Normalizer read(Slice slice) const {
    const float* column = values + slice.group * rows * channels + slice.channel;
    return {column[0], column[channels], rows == 3 ? column[2 * channels] : 0};
  }

  DEVICE void write(Slice slice, Normalizer normalizer) const {
    float* column = values + slice.group * rows * channels + slice.channel;
    column[0] = normalizer.mean;
    column[channels] = normalizer.r;
    if (rows == 3) column[2 * channels] = normalizer.rest;
  }
};

// weight·h + bias. The backward pass recomputes the ReLU's mask with this same arithmetic, bit for bit.
struct Affine {
  float mean, scale, shift;

  DEVICE float operator()(float x) const { return fmaf(x - mean, scale, shift); }
};

enum Activation : Index { no_activation, relu, silu };

DEVICE float sigmoid(float z) { return __fdividef(1, 1 + exp2f(z * -1.44269504f)); }

DEVICE float activated(Index activation, float z) {
  if (activation == silu) return z * sigmoid(z);
  return activation == relu && z < 0 ? 0 : z;  // fmaxf would hide a NaN
}

// The real values in a slice of a group. `counts` has them where there is a mask, and is null otherwise.
DEVICE double count_of(Index group, double positions, const float* counts) {
  return counts ? counts[group] : positions;
}

struct Parameters {
  const float *weight, *bias;  // either may be null

  DEVICE float weight_of(Index channel) const { return weight ? weight[channel] : 1; }

  DEVICE Affine affine(Index channel, Normalizer normalizer) const {
    const float scale = weight_of(channel) * normalizer.r;
    return {normalizer.mean, scale, fmaf(-normalizer.rest, scale, bias ? bias[channel] : 0)};
  }
};

struct Running {
  float *mean, *var;  // null if there are none
  Index* batches;
  // For the cumulative average, a copy of `batches`: the original changes while other blocks still need it.
  const Index* batches_before;
  double momentum;
  Index correction;

  DEVICE void update(Index channel, double count, double batch_mean, double m2) const {
    if (count > 1) move(channel, batch_mean, m2 / (count - correction));
  }

  DEVICE void move(Index channel, double batch_mean, double variance) const {
    if (!mean) return;
    const double share = batches_before ? 1. / (*batches_before + 1) : momentum;
    const float new_mean = (1 - share) * mean[channel] + share * batch_mean;
    const float new_var = (1 - share) * var[channel] + share * variance;
    if (isfinite(new_mean) && isfinite(new_var)) {
      mean[channel] = new_mean;
      var[channel] = new_var;
    }
    if (channel == 0) ++*batches;
  }
};
