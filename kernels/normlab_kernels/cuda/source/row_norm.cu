// Layer norm and RMS norm of x + residual, and their gradients. A row is a slice of a planar Tile. One team
// serves it whole, and keeps as much of it as fits in shared memory between its two passes.
#include "gradient_sums.cuh"
#include "moments.cuh"
#include "tile.cuh"

template <int Width>
DEVICE Pack<float, Width> weights_at(const float* weight, Step step) {
  return weight ? load<Width>(weight, step.position) : Pack<float, Width>::of([](int) { return 1.f; });
}

DEVICE float normalized(float x, Normalizer by) { return ((x - by.mean) - by.rest) * by.r; }

template <class T, int Width, Layout layout>
KERNEL row_norm_forward(Index groups, Index outer, Index rows, Index length, Index stashed,  //
                        const T* x, const T* residual, const float* weight, const float* bias, double eps,
                        Index centred, Index rounds_before_weight, T* y, T* stream, float* statistics) {
  using Values = Pack<T, Width>;
  struct Inputs {
    Values x, residual;
  };
  const Tile<Width, layout> tile(groups, outer, rows, length);
  const auto stash = tile.template stash<Values>(stashed);
  const auto fetch = [&](Step step) {
    return Inputs{load<Width>(x, step.offset), load_if_given<Width>(residual, step.offset)};
  };
  const auto added = [&](Inputs in) {
    return residual ? Values::of([&](int i) { return in.x[i] + in.residual[i]; }) : in.x;
  };

  Welford<Width> items;
  tile.walk_backwards(fetch, [&](Step step, Inputs in) {
    const Values values = added(in);
    if (stream) values.store(stream + step.offset);
    items.add(values);
    stash.offer(step, values);
  });
  Array<Moments, 1> moments = {};
  UNROLLED(i, Width) moments[0] = MergeMoments()(moments[0], items[i]);

  const Normalizer by = tile.reduce_and_share(moments, MergeMoments(), [&](Slice slice, Moments total) {
    const float mean = total.mean + total.rest, variance = total.m2 / length + float(eps);
    const Normalizer row = centred ? Normalizer{total.mean, rsqrtf(variance), total.rest}
                                   : Normalizer{0, rsqrtf(fmaf(mean, mean, variance)), 0};
    Statistics<float>{statistics, rows}.write(slice, row);
    return row;
  })[0];

  tile.walk([&](Step step) { return stash.holds(step) ? Inputs{} : fetch(step); },
            [&](Step step, Inputs in) {
              const Values values = stash.holds(step) ? stash.get(step) : added(in);
              const auto weights = weights_at<Width>(weight, step);
              const auto biases = load_if_given<Width>(bias, step.position);
              store<Width>(y, step.offset, [&](int i) {
                const float h = normalized(values[i], by);
                return fmaf(rounds_before_weight ? float(T(h)) : h, weights[i], biases[i]);
              });
            });
}

template <class T, int Width, Layout layout>
KERNEL row_norm_backward(Index groups, Index outer, Index rows, Index length, Index stashed,  //
                         const T* grad, const T* stream_grad, const T* x, const float* weight,
                         const float* statistics, Index centred, T* dx) {
  struct Inputs {
    Pack<T, Width> x, grad;
  };
  struct Fetched {
    Inputs inputs;
    Pack<T, Width> stream_grad;
  };
  const Tile<Width, layout> tile(groups, outer, rows, length);
  const auto stash = tile.template stash<Inputs>(stashed);
  const auto fetch = [&](Step step) {
    return Inputs{load<Width>(x, step.offset), load<Width>(grad, step.offset)};
  };
  const Normalizer by =
      tile.for_lanes([&](Slice slice) { return Statistics<const float>{statistics, rows}.read(slice); })[0];

  Array<CentredSums, 1> sums = {};
  tile.walk_backwards(fetch, [&](Step step, Inputs in) {
    stash.offer(step, in);
    const auto weights = weights_at<Width>(weight, step);
    UNROLLED(i, Width) sums[0].add(in.grad[i] * weights[i], normalized(in.x[i], by));
  });
  const Correction pull = tile.reduce_and_share(sums, MergeSums(), [&](Slice, CentredSums total) {
    return Correction{total.gd / length, centred ? total.g / length : 0};
  })[0];

  tile.walk(
      [&](Step step) {
        return Fetched{stash.holds(step) ? Inputs{} : fetch(step),
                       load_if_given<Width>(stream_grad, step.offset)};
      },
      [&](Step step, Fetched fetched) {
        const Inputs in = stash.holds(step) ? stash.get(step) : fetched.inputs;
        const auto weights = weights_at<Width>(weight, step);
        store<Width>(dx, step.offset, [&](int i) {
          const float q = fmaf(in.grad[i], weights[i], -pull.offset);
          return fmaf(fmaf(-pull.slope, normalized(in.x[i], by), q), by.r, fetched.stream_grad[i]);
        });
      });
}

// Σgh and Σg for each column. These sums run across the rows, so here a slice is a column of an interleaved
// Tile, and the positions in it number the rows.
template <class T, int Width, Layout layout>
KERNEL row_parameter_gradients(Index groups, Index rows, Index length, Index inner, const T* grad, const T* x,
                               const float* statistics, float* partials /* (2, length, splits) */) {
  struct Inputs {
    Pack<T, Width> x, grad;
    Normalizer by;
  };
  struct alignas(8) Sums {
    float gh, g;
  };
  const Tile<Width, layout> tile(groups, rows, length, inner);

  Array<Sums, Width> sums = {};
  tile.walk_backwards(
      [&](Step step) {
        return Inputs{load<Width>(x, step.offset), load<Width>(grad, step.offset),
                      Statistics<const float>{statistics, rows}.read({step.position, 0, step.position})};
      },
      [&](Step, Inputs in) {
        UNROLLED(i, Width) {
          sums[i] = {fmaf(in.grad[i], normalized(in.x[i], in.by), sums[i].gh), sums[i].g + in.grad[i]};
        }
      });
  tile.reduce(
      sums, [](Sums a, Sums b) { return Sums{a.gh + b.gh, a.g + b.g}; },
      [&](Slice slice, Sums total) {
        partials[tile.split_of(slice)] = total.gh;
        partials[tile.split_of(slice) + length * gridDim.y] = total.g;
      });
}
