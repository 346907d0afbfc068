#pragma once

struct __nv_bfloat16 {
  unsigned short bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const unsigned wide = __builtin_bit_cast(unsigned, value);
    const unsigned to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits = value != value ? 0x7fff : (wide + to_nearest_even) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {__nv_bfloat16(x), __nv_bfloat16(y)}; }
