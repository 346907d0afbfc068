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

// For the small kernels between two passes over the activations. Each channel has a team of blockDim.x
// threads, within one warp. The first of them speaks for the channel.
struct ChannelTeam {
  Index channels;
  Index channel = Index(blockIdx.x) * blockDim.y + threadIdx.y;
  bool leads = threadIdx.x == 0 && channel < channels;

  // Merges `partials`, of shape (groups, channels, splits), and has the leader call visit(slice, total) for
  // one group after another. Every thread of the block must call it.
  template <class Partial, class Merge, class Visit>
  DEVICE void for_each_group(const Partial* partials, Index groups, Index splits, Merge merge,
                             Visit visit) const {
    // Each visit needs the one before, but loads and shuffles do not: several groups do theirs at once.
    constexpr int batch = 8;
    for (Index first = 0; first < groups; first += batch) {
      const int size = first + batch < groups ? batch : groups - first;
      Partial totals[batch] = {};
      if (groups == 1) {
        totals[0] = own_share(partials, splits, merge);
      } else {
        ROLLED for (Index split = threadIdx.x; split < splits && channel < channels; split += blockDim.x) {
          Partial fetched[batch] = {};
          UNROLLED(i, batch)
            if (i < size) fetched[i] = partials[((first + i) * channels + channel) * splits + split];
          UNROLLED(i, batch) totals[i] = merge(totals[i], fetched[i]);
        }
      }
      ROLLED for (unsigned distance = 1; distance < blockDim.x; distance *= 2) {
        UNROLLED(i, batch)
          if (i < size) totals[i] = merge(totals[i], shuffle_xor(totals[i], distance));
      }
      // Shifting the queue keeps it in registers, where indexing it would not.
      ROLLED for (Index group = first; group < first + size && leads; ++group) {
        visit(Slice{group * channels + channel, group, channel}, totals[0]);
        UNROLLED(i, batch - 1) totals[i] = totals[i + 1];
      }
    }
  }

  // One group may have hundreds of splits, so there it is the splits that load several at once.
  template <class Partial, class Merge>
  DEVICE Partial own_share(const Partial* partials, Index splits, Merge merge) const {
    constexpr int batch = 8;
    Partial total = {};
    ROLLED for (Index split = threadIdx.x; split < splits && channel < channels;
                split += batch * blockDim.x) {
      Partial fetched[batch] = {};
      UNROLLED(i, batch) {
        if (split + i * blockDim.x < splits) fetched[i] = partials[channel * splits + split + i * blockDim.x];
      }
      UNROLLED(i, batch) total = merge(total, fetched[i]);
    }
    return total;
  }
};
