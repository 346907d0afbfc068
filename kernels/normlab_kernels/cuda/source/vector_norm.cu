// y = weight·x/‖x‖ for each vector, which is a slice of a Tile, and its gradients.
//
// A vector that one block serves takes one launch. Where blocks split it, the same kernel runs twice: first
// with `partials_out`, which only measures, and then with `partials_in`, which only writes.
#include "norms.cuh"
#include "tile.cuh"

template <int Width, Layout layout, class Norm>
struct Vectors {
  using Threads = Tile<Width, layout, 64>;  // a lane's state takes more registers than in batch norm
  using Partial = Totals<typename Norm::Tally>;
  using Partials = Array<Partial, Threads::lanes>;
  using Scalings = Array<Scaling<typename Norm::Tally>, Threads::lanes>;
  using Weights = Pack<float, Threads::span>;

  const Threads& tile;
  Norm norm;
  const float* weight;  // one for each position of a vector, or null

  DEVICE Weights weights(Step step) const {
    return weight ? load<Threads::span>(weight, step.position) : Weights::of([](int) { return 1.f; });
  }

  // q(i) is the weighted gradient of item i.
  template <class T, class Gradient>
  DEVICE void add(Partials& totals, Step step, Pack<T, Width> x, Gradient q) const {
    UNROLLED(lane, Threads::lanes) {
      const int first = lane * Threads::span;
      float largest = totals[lane].peak;
      UNROLLED(i, Threads::span) largest = larger_magnitude(largest, x[first + i]);
      const Peak peak = Peak::at(largest);

      Partial total = against(peak, totals[lane], norm);
      UNROLLED(i, Threads::span) {
        total.dot = fmaf(q(first + i), peak.ratio(x[first + i]), total.dot);
        total.tally = norm.join(total.tally, norm.tally(peak, x[first + i], step.offset + first + i));
      }
      totals[lane] = total;
    }
  }

  // Runs this launch's part of measure(totals), the reduction, and write(scalings).
  template <class Measure, class Write>
  DEVICE void run(const Partial* partials_in, Partial* partials_out, Measure measure, Write write) const {
    const auto merge = [this](Partial a, Partial b) { return merged(a, b, norm); };
    Partials mine = {};
    if (partials_in) {
      mine = tile.collect(partials_in, merge);
    } else {
      measure(mine);
    }
    const auto scalings = tile.reduce_and_share(mine, merge, [&](Slice slice, Partial total) {
      if (partials_out) partials_out[tile.split_of(slice)] = total;
      return total.peak == 0 ? Scaling<typename Norm::Tally>{} : norm.scaling(total);
    });
    if (!partials_out) write(scalings);
  }
};

template <class T, int Width, Layout layout, class Norm>
KERNEL vector_norm_forward(Index groups, Index outer, Index channels, Index inner, Index stashed,
                           const Totals<typename Norm::Tally>* partials_in,
                           Totals<typename Norm::Tally>* partials_out,  //
                           const T* x, const float* weight, double p, double floor, T* y) {
  using Values = Pack<T, Width>;
  using Pass = Vectors<Width, layout, Norm>;
  const typename Pass::Threads tile(groups, outer, channels, inner);
  const Pass vectors{tile, {float(p), float(floor)}, weight};
  const auto stash = tile.template stash<Values>(stashed);
  const auto fetch = [&](Step step) { return load<Width>(x, step.offset); };

  const auto measure = [&](typename Pass::Partials& totals) {
    tile.walk_backwards(fetch, [&](Step step, Values in) {
      stash.offer(step, in);
      vectors.add(totals, step, in, [](int) { return 0.f; });
    });
  };
  const auto write = [&](const typename Pass::Scalings& scalings) {
    tile.walk([&](Step step) { return stash.holds(step) ? Values{} : fetch(step); },
              [&](Step step, Values fetched) {
                const Values in = stash.holds(step) ? stash.get(step) : fetched;
                const auto weights = vectors.weights(step);
                store<Width>(y, step.offset, [&](int i) {
                  const auto& by = scalings[tile.lane_of(i)];
                  return by.peak.ratio(in[i]) * by.factor * weights[tile.position_of(i)];
                });
              });
  };
  vectors.run(partials_in, partials_out, measure, write);
}

// For the weight's gradient, each vector's u = x·prescale·gain goes to `prescales` and `gains`, if they are
// given.
template <class T, int Width, Layout layout, class Norm>
KERNEL vector_norm_backward(Index groups, Index outer, Index channels, Index inner, Index stashed,
                            const Totals<typename Norm::Tally>* partials_in,
                            Totals<typename Norm::Tally>* partials_out,               //
                            const T* x, const float* weight, double p, double floor,  //
                            const T* grad, T* dx, float* prescales, float* gains) {
  struct Inputs {
    Pack<T, Width> x, grad;
  };
  using Pass = Vectors<Width, layout, Norm>;
  const typename Pass::Threads tile(groups, outer, channels, inner);
  const Pass vectors{tile, {float(p), float(floor)}, weight};
  const auto stash = tile.template stash<Inputs>(stashed);
  const auto fetch = [&](Step step) {
    return Inputs{load<Width>(x, step.offset), load<Width>(grad, step.offset)};
  };

  const auto measure = [&](typename Pass::Partials& totals) {
    tile.walk_backwards(fetch, [&](Step step, Inputs in) {
      stash.offer(step, in);
      const auto weights = vectors.weights(step);
      vectors.add(totals, step, in.x, [&](int i) { return in.grad[i] * weights[tile.position_of(i)]; });
    });
  };
  const auto write = [&](const typename Pass::Scalings& scalings) {
    if (gains && tile.leads()) {
      tile.for_each_lane([&](int lane, Slice slice) {
        prescales[slice.index] = scalings[lane].peak.prescale;
        gains[slice.index] = scalings[lane].peak.inverse * scalings[lane].factor;
      });
    }
    tile.walk([&](Step step) { return stash.holds(step) ? Inputs{} : fetch(step); },
              [&](Step step, Inputs fetched) {
                const Inputs in = stash.holds(step) ? stash.get(step) : fetched;
                const auto weights = vectors.weights(step);
                store<Width>(dx, step.offset, [&](int i) {
                  const auto& by = scalings[tile.lane_of(i)];
                  const float q = in.grad[i] * weights[tile.position_of(i)];
                  const float slope = vectors.norm.slope(by, in.x[i], step.offset + i);
                  return by.peak.ratio(fmaf(-slope, by.pull, q) * by.factor);
                });
              });
  };
  vectors.run(partials_in, partials_out, measure, write);
}

// Σ grad·u for each weight. This sum runs across the vectors, so here a slice is one weight's values, and
// their positions in it number the vectors.
template <class T, int Width, Layout layout>
KERNEL vector_weight_gradient(Index groups, Index outer, Index channels, Index inner, const T* x,
                              const T* grad, const float* prescales, const float* gains,
                              float* partials /* (channels, splits) */) {
  using Threads = Tile<Width, layout>;
  struct Inputs {
    Pack<T, Width> x, grad;
    Pack<float, Threads::span> prescales, gains;
  };
  const Threads tile(groups, outer, channels, inner);

  Array<float, Threads::lanes> sums = {};
  tile.walk_backwards(
      [&](Step step) {
        return Inputs{load<Width>(x, step.offset), load<Width>(grad, step.offset),
                      load<Threads::span>(prescales, step.position),
                      load<Threads::span>(gains, step.position)};
      },
      [&](Step, Inputs in) {
        UNROLLED(i, Width) {
          const float u = in.x[i] * in.prescales[tile.position_of(i)] * in.gains[tile.position_of(i)];
          sums[tile.lane_of(i)] += in.grad[i] * u;
        }
      });
  tile.reduce(
      sums, [](float a, float b) { return a + b; },
      [&](Slice slice, float total) { partials[tile.split_of(slice)] = total; });
}
