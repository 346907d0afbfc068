// y = activation(weight·h + bias + residual).
//
// A channel that fits in shared memory takes one launch, which reads x once: `normalize_on_chip`. Any other
// takes three: `measure`, `merge_moments` and `normalize`. Ranks, group norm and the online layer replace
// the middle one. Masks and SiLU always take the three.
#include "channel.cuh"
#include "moments.cuh"
#include "tile.cuh"

template <class T, int Width, Layout layout>
DEVICE auto own_moments(const Tile<Width, layout>& tile, const T* x, Index stashed) {
  const auto stash = tile.template stash<Pack<T, Width>>(stashed);
  Welford<Width> items;
  tile.walk_backwards([&](Step step) { return load<Width>(x, step.offset); },
                      [&](Step step, Pack<T, Width> pack) {
                        items.add(pack);
                        stash.offer(step, pack);
                      });
  Array<Moments, Tile<Width, layout>::lanes> moments = {};
  UNROLLED(i, Width) moments[tile.lane_of(i)] = MergeMoments()(moments[tile.lane_of(i)], items[i]);
  return moments;
}

// Items of a pack may have different counts here, so each value is merged on its own.
template <class T, int Width, Layout layout>
DEVICE auto own_real_moments(const Tile<Width, layout>& tile, const T* x, Mask mask) {
  Array<Moments, Tile<Width, layout>::lanes> moments = {};
  tile.walk_backwards([&](Step step) { return load<Width>(x, step.offset); },
                      [&](Step step, Pack<T, Width> pack) {
                        UNROLLED(i, Width) {
                          Moments& own = moments[tile.lane_of(i)];
                          if (mask.is_real(step.position + tile.position_of(i)))
                            own = MergeMoments()(own, {1, pack[i], 0, 0});
                        }
                      });
  return moments;
}

template <class T, int Width, Layout layout, int lanes>
DEVICE void write_output(const Tile<Width, layout>& tile, const Array<Affine, lanes>& affine, const T* x,
                         const T* residual, T* y, Index activation, Index stashed, Mask mask = {}) {
  struct Inputs {
    Pack<T, Width> x, residual;
  };
  const auto stash = tile.template stash<Pack<T, Width>>(stashed);
  tile.walk(
      [&](Step step) {
        return Inputs{stash.holds(step) ? Pack<T, Width>{} : load<Width>(x, step.offset),
                      load_if_given<Width>(residual, step.offset)};
      },
      [&](Step step, Inputs in) {
        const auto values = stash.holds(step) ? stash.get(step) : in.x;
        store<Width>(y, step.offset, [&](int i) {
          const float value = affine[tile.lane_of(i)](values[i]) + in.residual[i];
          return mask.is_real(step.position + tile.position_of(i)) ? activated(activation, value) : 0;
        });
      });
}

// With running values, `groups` must be 1.
template <class T, int Width, Layout layout>
KERNEL normalize_on_chip(Index groups, Index outer, Index channels, Index inner, Index stashed,  //
                         const T* x, const T* residual, const float* weight, const float* bias,
                         Index activation, T* y, float* statistics, double eps, Index correction,  //
                         float* running_mean, float* running_var, Index* batches, const Index* batches_before,
                         double momentum, Index running_correction) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const Running running{running_mean, running_var, batches, batches_before, momentum, running_correction};
  const double count = outer * inner;

  const auto affine =
      tile.reduce_and_share(own_moments(tile, x, stashed), MergeMoments(), [&](Slice slice, Moments total) {
        const Normalizer normalizer = normalizer_of(count, total.exact_mean(), total.m2, eps, correction);
        Statistics<float>{statistics, channels}.write(slice, normalizer);
        running.update(slice.channel, count, total.exact_mean(), total.m2);
        return Parameters{weight, bias}.affine(slice.channel, normalizer);
      });
  write_output(tile, affine, x, residual, y, activation ? relu : no_activation, stashed);
}

template <class T, int Width, Layout layout>
KERNEL measure(Index groups, Index outer, Index channels, Index inner, const T* x,
               Moments* partials /* (groups, channels, splits) */, const float* mask) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  tile.reduce(mask ? own_real_moments(tile, x, tile.mask(mask, outer * inner)) : own_moments(tile, x, 0),
              MergeMoments(),
              [&](Slice slice, Moments total) { partials[tile.split_of(slice)] = total; });
}

template <class T, int Width, Layout layout>
KERNEL normalize(Index groups, Index outer, Index channels, Index inner,  //
                 const T* x, const T* residual, const float* weight, const float* bias, Index activation,
                 T* y, const float* statistics, Index statistics_rows, const float* mask) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const Statistics<const float> saved{statistics, channels, statistics_rows};
  const auto affine = tile.for_lanes(
      [&](Slice slice) { return Parameters{weight, bias}.affine(slice.channel, saved.read(slice)); });
  write_output(tile, affine, x, residual, y, activation, 0, tile.mask(mask, outer * inner));
}

// Eval mode. It saves the values that it used, since the running ones may move before the backward pass.
template <class T, int Width, Layout layout>
KERNEL normalize_with_running(Index groups, Index outer, Index channels, Index inner,  //
                              const T* x, const T* residual, const float* weight, const float* bias,
                              Index activation, T* y, float* statistics, double eps,
                              const float* running_mean, const float* running_var, const float* mask) {
  const Tile<Width, layout> tile(groups, outer, channels, inner);
  const auto affine = tile.for_lanes([&](Slice slice) {
    const Normalizer normalizer{running_mean[slice.channel], rsqrtf(running_var[slice.channel] + float(eps)),
                                0};
    if (tile.leads()) Statistics<float>{statistics, channels}.write(slice, normalizer);
    return Parameters{weight, bias}.affine(slice.channel, normalizer);
  });
  write_output(tile, affine, x, residual, y, activation, 0, tile.mask(mask, outer * inner));
}
