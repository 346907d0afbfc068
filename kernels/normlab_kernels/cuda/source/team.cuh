// Merging partial results among threads. The order is fixed and no atomics take part, so the same input
// gives the same bits. A partial result of all zeros stands for no values.
#pragma once

#include "pack.cuh"

constexpr int warp_size = 32;

// The values of one group and channel, which are reduced together.
struct Slice {
  Index index, group, channel;
};

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  constexpr int count = sizeof(T) / 4;
  auto words = bit_cast<Array<unsigned, count>>(value);
  UNROLLED(i, count) words[i] = __shfl_xor_sync(~0u, words[i], distance);
  return bit_cast<T>(words);
}

// Merges partials[first], partials[first + stride], and so on below `end`.
template <class Partial, class Merge>
DEVICE Partial merge_strided(const Partial* partials, int first, int end, int stride, Merge merge) {
  constexpr int batch = 4;
  Partial total = {};
  ROLLED for (int at = first; at < end; at += batch * stride) {
    Partial fetched[batch] = {};
    UNROLLED(i, batch)
      if (at + i * stride < end) fetched[i] = partials[at + i * stride];
    UNROLLED(i, batch) total = merge(total, fetched[i]);
  }
  return total;
}

// For the small kernels between two passes over the activations. Each channel has a team of blockDim.x
// threads, within one warp and no more than there are splits. The first of them speaks for the channel.
struct ChannelTeam {
  Index channels;
  Index channel = Index(blockIdx.x) * blockDim.y + threadIdx.y;
  bool leads = threadIdx.x == 0 && channel < channels;

  // Merges `partials`, of shape (groups, channels, splits), and has the leader call visit(slice, total) for
  // one group after another. Every thread of the block must call it.
  template <class Partial, class Merge, class Visit>
  DEVICE void for_each_group(const Partial* partials, Index groups, Index splits, Merge merge,
                             Visit visit) const {
    // The visits depend on each other, but the loads do not: several groups wait for memory at once.
    constexpr int batch = 8;
    const Index mine = channel < channels ? channel : 0;
    auto partials_of = [&](Index group) { return partials + (group * channels + mine) * splits; };

    for (Index first = 0; first < groups; first += batch) {
      Partial queue[batch] = {};
      UNROLLED(i, batch)
        if (first + i < groups) queue[i] = partials_of(first + i)[threadIdx.x];
      ROLLED for (Index group = first; group < first + batch && group < groups; ++group) {
        Partial total = queue[0];
        UNROLLED(i, batch - 1) queue[i] = queue[i + 1];
        if (splits > blockDim.x) {
          total = merge(
              total, merge_strided(partials_of(group), threadIdx.x + blockDim.x, splits, blockDim.x, merge));
        }
        ROLLED for (unsigned distance = 1; distance < blockDim.x; distance *= 2) {
          total = merge(total, shuffle_xor(total, distance));
        }
        if (leads) visit(Slice{group * channels + channel, group, channel}, total);
      }
    }
  }
};
