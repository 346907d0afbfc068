// Mean and M2 = Σ(x − mean)² in float arithmetic, accurate even where the mean dwarfs the spread.
// Doubles would be simpler, but most cards run them at 1/64 of the speed.
#pragma once

#include "pack.cuh"

// The mean is `mean + rest`: one float near 40,000 would leave an error of 0.002 in every x − mean.
struct alignas(16) Moments {
  float count, mean, rest, m2;

  DEVICE double exact_mean() const { return double(mean) + rest; }
};

// The pairwise update of Chan, Golub and LeVeque.
struct MergeMoments {
  DEVICE Moments operator()(Moments a, Moments b) const {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    const float count = a.count + b.count, share = __fdividef(b.count, count);
    const float gap = (b.mean - a.mean) + (b.rest - a.rest);
    const float move = fmaf(gap, share, a.rest), mean = a.mean + move;
    return {count, mean, move - (mean - a.mean), fmaf(gap * share * a.count, gap, a.m2 + b.m2)};
  }
};

// Welford's update for each item of a pack, on values shifted by the first that it saw.
template <int Width>
struct Welford {
  float count = 0;
  float first[Width] = {}, mean[Width] = {}, m2[Width] = {};

  template <class T>
  DEVICE void add(Pack<T, Width> x) {
    if (count == 0)
      UNROLLED(i, Width) first[i] = x[i];
    const float share = __fdividef(1, ++count);
    UNROLLED(i, Width) {
      const float shifted = x[i] - first[i], gap = shifted - mean[i];
      mean[i] = fmaf(gap, share, mean[i]);
      m2[i] = fmaf(gap, shifted - mean[i], m2[i]);
    }
  }

  DEVICE Moments operator[](int i) const { return {count, first[i], mean[i], m2[i]}; }
};
