// How threads share out a tensor. Every kernel that touches activations goes through a Tile.
//
// Memory is read as (groups, outer, channels, inner). A *slice* is the outer × inner values of one group and
// channel, which are reduced together: a channel of batch norm, or a row of the Lp norms. A block serves a
// *tile* of neighbouring slices, and gives each a *team* of threads. Along gridDim.y, several blocks split
// the same tile. threadIdx.x always runs along memory, so that a warp's loads coalesce:
//
//                   a pack holds               threadIdx.x       threadIdx.y
//   planar          values of one slice        member of a team  slice
//   interleaved     one value of each slice    pack of slices    member of a team      (inner is 1)
//
// Both block dimensions are powers of two, and a block is whole warps. tiling.py chooses them.
#pragma once

#include "team.cuh"

enum Layout { planar, interleaved };

// Shared memory holds the warps' partial results, then each slice's final one, then the stash.
constexpr int partial_bytes = 16, result_bytes = 32;
extern __shared__ uint4 shared_memory[];

// One pack of a thread's share.
struct Step {
  unsigned number;  // among the thread's own packs
  Index position;   // of its first value, in the slice
  Index offset;     // of its first value, in the tensor
};

// 1 at real positions and 0 at padding. Without values, all are real.
struct Mask {
  const float* values = nullptr;

  DEVICE bool is_real(Index position) const { return !values || values[position] != 0; }
};

DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE int threads_in_block() { return blockDim.x * blockDim.y; }

// Keeps each thread's first packs on chip for a second pass. No thread reads another's, so it needs no
// barrier.
template <class Kept>
struct Stash {
  Kept* slots;
  unsigned capacity;  // packs for each thread

  DEVICE bool holds(Step step) const { return step.number < capacity; }
  DEVICE Kept get(Step step) const { return slots[step.number * threads_in_block()]; }
  DEVICE void offer(Step step, Kept kept) const {
    if (holds(step)) slots[step.number * threads_in_block()] = kept;
  }
};

// A thread starts a batch of loads before it uses any: enough to cover the latency of memory, and no more
// than `bytes_in_flight`, which must fit in registers.
template <int Width, Layout layout, int bytes_in_flight = 128>
class Tile {
 public:
  // A thread has a *lane* for each slice that its packs touch.
  static constexpr int lanes = layout == interleaved ? Width : 1;
  static DEVICE int lane_of(int item) { return item % lanes; }

  template <class T>
  using PerLane = Array<T, lanes>;

  // A pack covers this many positions of each slice.
  static constexpr int span = Width / lanes;
  static DEVICE int position_of(int item) { return item % span; }

  DEVICE Tile(Index groups, Index outer, Index channels, Index inner)
      : slices_(groups * channels),
        channels_(channels),
        run_(layout == interleaved ? 1 : inner / Width),
        pitch_(channels * inner),
        first_pack_(Index(blockIdx.y) * team() + member()),
        slice_(slice_at(column() * lanes)),
        origin_(slice_.group * outer * pitch_ + slice_.channel * inner) {
    // Threads with nothing to do must still stay for the shuffles and barriers.
    const Index packs = slice_.index < slices_ ? outer * run_ : 0;
    steps_ = first_pack_ < packs ? (packs - 1 - first_pack_) / workers() + 1 : 0;
  }

  // True for one thread of each slice, in the whole grid.
  DEVICE bool leads() const { return first_pack_ == 0; }

  // The mask of this thread's group, which has a value for each position of a slice.
  DEVICE Mask mask(const float* values, Index positions) const {
    return {values ? values + slice_.group * positions : nullptr};
  }

  // Calls use(step, fetch(step)) for each pack of this thread.
  template <class Fetch, class Use>
  DEVICE void walk(Fetch fetch, Use use) const {
    traverse<1>(fetch, use);
  }

  // For the pass that reduces. It starts on what the previous kernel wrote last, and ends on what the next
  // pass reads first, so both find some of a large tensor still in L2.
  template <class Fetch, class Use>
  DEVICE void walk_backwards(Fetch fetch, Use use) const {
    traverse<-1>(fetch, use);
  }

  template <class Visit>
  DEVICE void for_each_lane(Visit visit) const {
    if (slice_.index >= slices_) return;
    UNROLLED(lane, lanes) visit(lane, Slice{slice_.index + lane, slice_.group, slice_.channel + lane});
  }

  // look_up(slice) for each lane.
  template <class LookUp>
  DEVICE auto for_lanes(LookUp look_up) const {
    PerLane<decltype(look_up(Slice()))> values = {};
    for_each_lane([&](int lane, Slice slice) { values[lane] = look_up(slice); });
    return values;
  }

  // Merges the team's partial results in a fixed order, and has one thread call finish(slice, total).
  // Every thread of the block must call it, and only once.
  template <class Partial, class Merge, class Finish>
  DEVICE void reduce(PerLane<Partial> mine, Merge merge, Finish finish) const {
    static_assert(sizeof(Partial) <= partial_bytes);
    // The bits of a thread's place in its warp that tell the members of a team apart.
    const int nearest = layout == interleaved ? blockDim.x : 1;
    ROLLED for (int distance = nearest; distance < nearest * members_in_warp(); distance *= 2) {
      UNROLLED(lane, lanes) mine[lane] = merge(mine[lane], shuffle_xor(mine[lane], distance));
    }

    Partial* partials = shared<Partial>(0);
    if (member() % members_in_warp() == 0) {
      const int part = member() / members_in_warp();
      UNROLLED(lane, lanes) partials[part * width() + column() * lanes + lane] = mine[lane];
    }
    __syncthreads();

    ROLLED for (int i = thread_in_block(); i < width() && first_slice() + i < slices_;
                i += threads_in_block()) {
      Partial total = partials[i];
      ROLLED for (int part = 1; part < parts(); ++part) total = merge(total, partials[part * width() + i]);
      finish(slice_at(i), total);
    }
  }

  // The same, and hands what `finish` returns to the whole team.
  template <class Partial, class Merge, class Finish>
  DEVICE auto reduce_and_share(PerLane<Partial> mine, Merge merge, Finish finish) const {
    using Result = decltype(finish(Slice(), Partial()));
    static_assert(sizeof(Result) <= result_bytes);
    Result* results = shared<Result>(partial_bytes * parts() * width());
    reduce(mine, merge,
           [&](Slice slice, Partial total) { results[slice.index - first_slice()] = finish(slice, total); });
    __syncthreads();
    return for_lanes([&](Slice slice) { return results[slice.index - first_slice()]; });
  }

  // Where this block's total for a slice goes, among partial results of shape (slices, gridDim.y).
  static DEVICE Index split_of(Slice slice) { return slice.index * gridDim.y + blockIdx.y; }

  // This thread's share of the partial results that an earlier launch of the same grid left.
  template <class Partial, class Merge>
  DEVICE PerLane<Partial> collect(const Partial* partials, Merge merge) const {
    PerLane<Partial> mine = {};
    ROLLED for (unsigned split = member(); split < gridDim.y; split += team()) {
      for_each_lane([&](int lane, Slice slice) {
        mine[lane] = merge(mine[lane], partials[slice.index * gridDim.y + split]);
      });
    }
    return mine;
  }

  template <class Kept>
  DEVICE Stash<Kept> stash(Index capacity) const {
    return {shared<Kept>((partial_bytes * parts() + result_bytes) * width()) + thread_in_block(),
            unsigned(capacity)};
  }

 private:
  static DEVICE int team() { return layout == interleaved ? blockDim.y : blockDim.x; }
  static DEVICE int member() { return layout == interleaved ? threadIdx.y : threadIdx.x; }
  static DEVICE int column() { return layout == interleaved ? threadIdx.x : threadIdx.y; }
  static DEVICE int width() { return layout == interleaved ? blockDim.x * Width : blockDim.y; }
  static DEVICE Index first_slice() { return Index(blockIdx.x) * width(); }
  static DEVICE int workers() { return gridDim.y * team(); }
  static DEVICE int members_in_warp() {
    return layout == interleaved ? warp_size / blockDim.x : min(team(), warp_size);
  }
  static DEVICE int parts() { return team() / members_in_warp(); }

  DEVICE Slice slice_at(int place_in_tile) const {
    const Index index = first_slice() + place_in_tile;
    return {index, index / channels_, index % channels_};
  }

  template <class T>
  static DEVICE T* shared(int byte) {
    return reinterpret_cast<T*>(shared_memory + byte / 16);
  }

  // A slice is runs of adjacent packs, `pitch_` values apart. The cursor steps through them without dividing.
  template <int direction, class Fetch, class Use>
  DEVICE void traverse(Fetch fetch, Use use) const {
    using Fetched = decltype(fetch(Step()));
    constexpr int batch = Width == 1 ? 8 : 4 * sizeof(Fetched) <= bytes_in_flight ? 4 : 2;

    const int first = direction > 0 ? 0 : max(steps_ - 1, 0);
    const Index pack = first_pack_ + Index(first) * workers();
    const Index spare = workers() % run_, leap = workers() / run_ * pitch_ + spare * Width;
    Index place = pack % run_, offset = origin_ + pack / run_ * pitch_ + place * Width;

    ROLLED for (int done = 0; done < steps_; done += batch) {
      Step steps[batch];
      Fetched fetched[batch];
      UNROLLED(i, batch) {
        const unsigned number = first + direction * (done + i);
        steps[i] = {number, (first_pack_ + Index(number) * workers()) * span, offset};
        if (done + i < steps_) fetched[i] = fetch(steps[i]);
        place += direction * spare;
        offset += direction * leap;
        if (direction > 0 ? place >= run_ : place < 0) {
          place -= direction * run_;
          offset += direction * (pitch_ - run_ * Width);
        }
      }
      UNROLLED(i, batch)
        if (done + i < steps_) use(steps[i], fetched[i]);
    }
  }

  Index slices_, channels_, run_, pitch_, first_pack_;
  Slice slice_;
  Index origin_;
  int steps_;
};
