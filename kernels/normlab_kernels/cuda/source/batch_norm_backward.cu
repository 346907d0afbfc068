// The gradients of y = activation(weight·h + bias + residual).
//
// As in the forward pass, there is one launch for a channel that fits in shared memory, `backward_on_chip`,
// and three for any other: `sum_gradients`, `merge_sums` and `input_gradient`.
#include "gradient_sums.cuh"
#include "tile.cuh"

// x and the gradient behind the ReLU, both 0 at padding.
template <class T, int Width>
struct Masked {
  Pack<T, Width> x, g;
};

template <class T, int Width, Layout layout>
struct Backward {
  using Threads = Tile<Width, layout>;
  template <class Value>
  using PerLane = Array<Value, Threads::lanes>;

  struct Inputs {
    Pack<T, Width> x, grad, y;
  };

  const Threads& tile;
  const T *grad, *x;
  const T* y;  // after a residual, y decides the ReLU's mask; otherwise it is null and x does
  Index activation;
  Parameters parameters;
  Statistics<const float> statistics;
  Mask padding = {};
  PerLane<Affine> affine = look_up_affine();

  DEVICE PerLane<Affine> look_up_affine() const {
    return tile.for_lanes(
        [&](Slice slice) { return parameters.affine(slice.channel, statistics.read(slice)); });
  }

  DEVICE Inputs fetch(Step step) const {
    return {load<Width>(x, step.offset), load<Width>(grad, step.offset),
            load_if_given<Width>(y, step.offset)};
  }

  DEVICE bool is_real(Step step, int i) const { return padding.is_real(step.position + tile.position_of(i)); }

  DEVICE Inputs unpadded(Step step, Inputs in) const {
    return {Pack<T, Width>::of([&](int i) { return is_real(step, i) ? in.x[i] : 0; }),
            Pack<T, Width>::of([&](int i) { return is_real(step, i) ? in.grad[i] : 0; }), in.y};
  }

  // SiLU's slope is applied only here, since a pack would round the product.
  DEVICE float gradient(const Masked<T, Width>& masked, int i) const {
    if (activation != silu) return masked.g[i];
    const float z = affine[tile.lane_of(i)](masked.x[i]), gate = sigmoid(z);
    return masked.g[i] * fmaf(z * gate, 1 - gate, gate);
  }

  // The masked gradient is also the residual's, and goes to `residual_grad` unless that is null.
  DEVICE Masked<T, Width> mask(Step step, Inputs in, T* residual_grad) const {
    if (padding.values) in = unpadded(step, in);
    if (activation != relu) return {in.x, in.grad};
    const auto g = Pack<T, Width>::of([&](int i) {
      const float output = y ? in.y[i] : affine[tile.lane_of(i)](in.x[i]);
      return output <= 0 ? 0 : in.grad[i];
    });
    if (residual_grad) g.store(residual_grad + step.offset);
    return {in.x, g};
  }

  DEVICE PerLane<CentredSums> own_sums(T* residual_grad, Index stashed) const {
    const auto stash = tile.template stash<Masked<T, Width>>(stashed);
    PerLane<CentredSums> sums = {};
    tile.walk_backwards([&](Step step) { return fetch(step); },
                        [&](Step step, Inputs in) {
                          const auto masked = mask(step, in, residual_grad);
                          stash.offer(step, masked);
                          UNROLLED(i, Width) {
                            const int lane = tile.lane_of(i);
                            sums[lane].add(gradient(masked, i), masked.x[i] - affine[lane].mean);
                          }
                        });
    return sums;
  }

  // The same correction, with its slope against x − mean instead of h.
  DEVICE Correction centred(Slice slice, Correction correction) const {
    const Normalizer normalizer = statistics.read(slice);
    const float slope = correction.slope * normalizer.r;
    return {slope, fmaf(-normalizer.rest, slope, correction.offset)};
  }

  // A correction of zeros is not the same as none: it would carry an infinite x into dx.
  DEVICE void write(T* dx, T* residual_grad, bool corrected, const PerLane<Correction>& corrections,
                    Index stashed) const {
    const auto stash = tile.template stash<Masked<T, Width>>(stashed);
    tile.walk([&](Step step) { return stash.holds(step) ? Inputs{} : fetch(step); },
              [&](Step step, Inputs in) {
                const auto masked = stash.holds(step) ? stash.get(step) : mask(step, in, residual_grad);
                store<Width>(dx, step.offset, [&](int i) {
                  const int lane = tile.lane_of(i);
                  const auto [slope, offset] = corrections[lane];
                  const float pull = corrected ? fmaf(masked.x[i] - affine[lane].mean, slope, offset) : 0;
                  return is_real(step, i) ? fmaf(affine[lane].scale, gradient(masked, i), -pull) : 0;
                });
              });
  }
};

// `groups` must be 1.
template <class T, int Width, Layout layout>
KERNEL backward_on_chip(Index groups, Index outer, Index channels, Index inner, Index stashed,  //
                        const T* grad, const T* x, const T* y, const float* weight, const float* bias,
                        Index activation, const float* statistics, Index statistics_rows,  //
                        T* dx, T* residual_grad, float* weight_grad, float* bias_grad, Index batch_statistics,
                        Index correction) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const Backward<T, Width, layout> pass{
      tile, grad, x, y, activation ? relu : no_activation, {weight, bias},
      {statistics, channels, statistics_rows}};

  const auto corrections = tile.reduce_and_share(
      pass.own_sums(residual_grad, stashed), MergeSums(), [&](Slice slice, CentredSums total) {
        const GradientSums sums = total.normalized(pass.statistics.read(slice));
        weight_grad[slice.channel] = sums.gh;
        bias_grad[slice.channel] = sums.g;
        const float scale = pass.parameters.weight_of(slice.channel) * sums.r;
        return pass.centred(slice, batch_correction(scale, outer * inner, sums.g, sums.gh, correction));
      });
  pass.write(dx, nullptr, batch_statistics, corrections, stashed);
}

template <class T, int Width, Layout layout>
KERNEL sum_gradients(Index groups, Index outer, Index channels, Index inner,  //
                     const T* grad, const T* x, const T* y, const float* weight, const float* bias,
                     Index activation, const float* statistics, Index statistics_rows,  //
                     T* residual_grad, GradientSums* partials /* (groups, channels, splits) */,
                     const float* mask) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const Backward<T, Width, layout> pass{
      tile, grad, x, y, activation, {weight, bias}, {statistics, channels, statistics_rows},
      tile.mask(mask, outer * inner)};
  tile.reduce(pass.own_sums(residual_grad, 0), MergeSums(), [&](Slice slice, CentredSums total) {
    partials[tile.split_of(slice)] = total.normalized(pass.statistics.read(slice));
  });
}

template <class T, int Width, Layout layout>
KERNEL input_gradient(Index groups, Index outer, Index channels, Index inner,  //
                      const T* grad, const T* x, const T* y, const float* weight, const float* bias,
                      Index activation, const float* statistics, Index statistics_rows,  //
                      T* dx, T* residual_grad, const Correction* corrections, const float* mask) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const Backward<T, Width, layout> pass{
      tile, grad, x, y, activation, {weight, bias}, {statistics, channels, statistics_rows},
      tile.mask(mask, outer * inner)};
  const auto centred = tile.for_lanes([&](Slice slice) {
    return corrections ? pass.centred(slice, corrections[slice.index]) : Correction{};
  });
  pass.write(dx, residual_grad, corrections != nullptr, centred, 0);
}
