// The sums behind the gradients of batch norm and the online layer. g is the gradient after the ReLU's mask.
#pragma once

#include "channel.cuh"

// Sums over a slice, and the r that normalized it. Only the online layer needs Σh and Σh².
struct GradientSums {
  float g, gh, h, hh, r;
};

// The same in terms of d = x − mean, which saves two registers for each lane while the sums grow.
struct alignas(16) CentredSums {
  float g, gd, d, dd;

  DEVICE void add(float gradient, float centred) {
    *this = {g + gradient, fmaf(gradient, centred, gd), d + centred, fmaf(centred, centred, dd)};
  }

  // Σh and Σh² leave out the mean's rest, which the online layer does not have.
  DEVICE GradientSums normalized(Normalizer by) const {
    return {g, fmaf(-by.rest, g, gd) * by.r, d * by.r, dd * by.r * by.r, by.r};
  }
};

struct MergeSums {
  DEVICE CentredSums operator()(CentredSums a, CentredSums b) const {
    return {a.g + b.g, a.gd + b.gd, a.d + b.d, a.dd + b.dd};
  }
  DEVICE GradientSums operator()(GradientSums a, GradientSums b) const {
    return {a.g + b.g, a.gh + b.gh, a.h + b.h, a.hh + b.hh, fmaxf(a.r, b.r)};
  }
};

// dx = weight·r·g − slope·h − offset
struct alignas(8) Correction {
  float slope, offset;
};

// What dx owes to the statistics' dependence on x. For one value `scale`, which is weight·r, is 0.
DEVICE Correction batch_correction(float scale, float count, float sum_g, float sum_gh, Index correction) {
  return {scale * (sum_gh / fmaxf(count - correction, 1)), scale * (sum_g / fmaxf(count, 1))};
}
