#pragma once

namespace emulator {
float from_half(unsigned short bits);
unsigned short to_half(float value);
}  // namespace emulator

struct __half {
  unsigned short bits;

  __half() = default;
  explicit __half(float value) : bits(emulator::to_half(value)) {}
  explicit operator float() const { return emulator::from_half(bits); }
};

struct __half2 {
  __half x, y;
};

inline __half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(__half, bits); }
inline float __half2float(__half value) { return float(value); }
inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
