// The p-norms of vectors, for any finite values. Everything is measured against the vector's *peak*, its
// largest |x|, so that no power overflows and the powers that matter do not underflow.
#pragma once

#include "pack.cuh"

// max(|a|, |b|) by their bits, where a NaN is the largest. fmaxf would lose it.
DEVICE float larger_magnitude(float a, float b) {
  constexpr int unsigned_part = 0x7fffffff;
  return bit_cast<float>(max(bit_cast<int>(a) & unsigned_part, bit_cast<int>(b) & unsigned_part));
}

// Divides by two multiplications. One would not do: the reciprocal of the largest and smallest floats is no
// float.
struct Peak {
  float value, prescale, inverse;

  static DEVICE Peak at(float value) {
    const float prescale = value < 0x1p-60f ? 0x1p64f : value > 0x1p60f ? 0x1p-64f : 1;
    return {value, prescale, value == 0 ? 0 : __fdividef(1, value * prescale)};
  }

  DEVICE float ratio(float x) const { return x * prescale * inverse; }

  // |x / peak|^exponent, but 0 where x is 0, and exactly 1 at the peak, however large the exponent.
  DEVICE float power(float x, float exponent) const {
    const float logarithm = fmaxf(__log2f(fabsf(ratio(x))), -150);
    return x == 0 ? 0 : fabsf(x) == value ? 1 : exp2f(exponent * logarithm);
  }
};

// What is known of part of a vector. With q = weight·grad, `dot` is Σ q·x/peak. The tally is the norm's own.
template <class Tally>
struct alignas(16) Totals {
  float peak, dot;
  Tally tally;
};

// u = peak.ratio(x)·factor and dx = peak.ratio((q − slope·pull)·factor). A zero vector has a factor of 0.
template <class Tally>
struct Scaling {
  Peak peak;
  float factor, pull;
  Tally tally;
};

// Each norm says what one value adds to its tally, how the tally changes when the peak rises, and the slope
// of the norm at a value, up to a factor that `pull` includes. `floor` is eps as a length: eps^(1/p).

template <bool euclidean>
struct FiniteNorm {
  using Tally = float;  // Σ|x/peak|ᵖ
  float p, floor;

  DEVICE Tally tally(Peak peak, float x, Index = 0) const {
    return euclidean ? peak.ratio(x) * peak.ratio(x) : peak.power(x, p);
  }
  DEVICE Tally join(Tally a, Tally b) const { return a + b; }
  DEVICE Tally lowered(Tally old, float old_peak, Peak peak) const { return old * tally(peak, old_peak); }
  DEVICE float slope(Scaling<Tally> by, float x, Index) const {
    return euclidean ? by.peak.ratio(x) : copysignf(by.peak.power(x, p - 1), x);
  }

  // eps counts as one more value, of size `floor`.
  DEVICE Scaling<Tally> scaling(Totals<Tally> totals) const {
    const Peak peak = Peak::at(larger_magnitude(totals.peak, floor));
    const float powers = lowered(totals.tally, totals.peak, peak) + tally(peak, floor);
    const float factor = euclidean ? rsqrtf(powers) : powf(powers, -1 / p);
    return {peak, factor, totals.dot * peak.ratio(totals.peak) / powers};
  }
};

using EuclideanNorm = FiniteNorm<true>;
using PowerNorm = FiniteNorm<false>;

struct MaximumNorm {
  using Tally = Index;  // where the peak first occurs, as a rank that is higher for earlier offsets
  float p, floor;

  static DEVICE Tally rank(Index offset) { return (1LL << 62) - offset; }

  DEVICE Tally tally(Peak peak, float x, Index offset) const {
    return fabsf(x) == peak.value ? rank(offset) : 0;
  }
  DEVICE Tally join(Tally a, Tally b) const { return a > b ? a : b; }
  DEVICE Tally lowered(Tally, float, Peak) const { return 0; }
  DEVICE float slope(Scaling<Tally> by, float x, Index offset) const {
    return rank(offset) == by.tally ? copysignf(1, x) : 0;
  }

  DEVICE Scaling<Tally> scaling(Totals<Tally> totals) const {
    const Peak peak = Peak::at(totals.peak + floor);
    return {peak, 1, totals.dot * peak.ratio(totals.peak), totals.tally};
  }
};

// The same totals, against a peak that is at least as high.
template <class Norm, class Tally>
DEVICE Totals<Tally> against(Peak peak, Totals<Tally> totals, Norm norm) {
  if (peak.value == totals.peak) return totals;
  return {peak.value, totals.dot * peak.ratio(totals.peak), norm.lowered(totals.tally, totals.peak, peak)};
}

template <class Norm, class Tally>
DEVICE Totals<Tally> merged(Totals<Tally> a, Totals<Tally> b, Norm norm) {
  const Peak peak = Peak::at(larger_magnitude(a.peak, b.peak));
  a = against(peak, a, norm);
  b = against(peak, b, norm);
  return {peak.value, a.dot + b.dot, norm.join(a.tally, b.tally)};
}
