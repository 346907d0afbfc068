// Loads and stores of up to 16 bytes. Memory holds float, __half or __nv_bfloat16; arithmetic is in float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
// No block has more than 512 threads, which leaves each thread up to 128 registers. Without the 1, the
// compiler sometimes spills to fit a second block.
#define KERNEL __global__ void __launch_bounds__(512, 1)

// Arrays stay in registers only while every index is known at compile time.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
// Left alone, the compiler also unrolls loops that gain nothing by it but registers and compile time.
#define ROLLED _Pragma("unroll 1")

using Index = long long;

template <class T, int Size>
struct Array {
  T items[Size];

  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// How each type sits in a word of 32 bits. The first argument only picks the overload.

DEVICE float unpack(const float*, unsigned word, int) { return bit_cast<float>(word); }
DEVICE float unpack(const __half*, unsigned word, int i) {
  return __half2float(__ushort_as_half(word >> 16 * i));
}
DEVICE float unpack(const __nv_bfloat16*, unsigned word, int i) {
  return bit_cast<float>(i == 0 ? word << 16 : word & 0xffff0000);
}

DEVICE float word_of(const float*, const float* values) { return values[0]; }
DEVICE __half2 word_of(const __half*, const float* values) { return __floats2half2_rn(values[0], values[1]); }
DEVICE __nv_bfloat162 word_of(const __nv_bfloat16*, const float* values) {
  return __floats2bfloat162_rn(values[0], values[1]);
}

// Neighbours in memory, moved 16 bytes at a time. They stay in raw words until they are used. Given an array
// of halves, the compiler unpacks each load on the spot, and so waits for it before it starts the next.
template <class T, int Width>
struct alignas(16) Pack {
  static constexpr int per_word = 4 / sizeof(T), quads = Width / per_word / 4;
  static constexpr const T* type = nullptr;
  unsigned words[4 * quads];

  // Intrinsics, because the compiler breaks some plain assignments of a pack into scalar moves.
  // A kernel must not write to what it loads.
  static DEVICE Pack load(const T* address) {
    uint4 loaded[quads];
    UNROLLED(i, quads) loaded[i] = __ldg(reinterpret_cast<const uint4*>(address) + i);
    return bit_cast<Pack>(loaded);
  }
  DEVICE void store(T* address) const { __stwb(reinterpret_cast<uint4*>(address), bit_cast<uint4>(words)); }

  // value(i) for each item, rounded to T.
  template <class Value>
  static DEVICE Pack of(Value value) {
    float values[Width];
    UNROLLED(i, Width) values[i] = value(i);
    Pack pack;
    UNROLLED(i, 4 * quads) pack.words[i] = bit_cast<unsigned>(word_of(type, values + i * per_word));
    return pack;
  }
  DEVICE float operator[](int i) const { return unpack(type, words[i / per_word], i % per_word); }
};

// For shapes and addresses that 16 bytes do not divide.
template <class T>
struct Pack<T, 1> {
  T item;

  static DEVICE Pack load(const T* address) { return {*address}; }
  DEVICE void store(T* address) const { *address = item; }

  template <class Value>
  static DEVICE Pack of(Value value) {
    return {T(value(0))};
  }
  DEVICE float operator[](int) const { return float(item); }
};

template <int Width, class T>
DEVICE Pack<T, Width> load(const T* values, Index offset) {
  return Pack<T, Width>::load(values + offset);
}

// For an optional input: zeros if it is null.
template <int Width, class T>
DEVICE Pack<T, Width> load_if_given(const T* values, Index offset) {
  return values ? load<Width>(values, offset) : Pack<T, Width>{};
}

// Writes value(i) to values[offset + i], for each item of a pack.
template <int Width, class T, class Value>
DEVICE void store(T* values, Index offset, Value value) {
  Pack<T, Width>::of(value).store(values + offset);
}
