// Functions that a GPU only approximates. Each is made about as wrong as CUDA's programming guide allows, so
// that a tolerance which holds here does not owe that to the C library.
#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {
namespace {

// 1 or −1: haphazard, but always the same for one argument.
int direction(float argument) { return std::bit_cast<uint32_t>(argument) * 2654435761u >> 31 ? 1 : -1; }

// Powers of two, zeros and infinities stay exact.
float off_by(int ulps, float exact, float argument) {
  const uint32_t bits = std::bit_cast<uint32_t>(exact);
  if (!std::isnormal(exact) || bits << 9 == 0) return exact;
  return std::bit_cast<float>(bits + ulps * direction(argument));
}

}  // namespace

float fast_divide(float dividend, float divisor) {
  if (std::abs(divisor) > 0x1p126f) return dividend * 0;
  return dividend * off_by(1, 1 / divisor, divisor);
}

float fast_log2(float x) {
  if (x >= 0.5f && x <= 2) return std::log2(x) + 0x1p-22f * direction(x);
  return off_by(2, std::log2(x), x);
}

float exp2(float x) { return off_by(2, std::exp2(x), x); }
float pow(float x, float exponent) { return off_by(4, std::pow(x, exponent), x); }
float rsqrt(float x) { return off_by(2, 1 / std::sqrt(double(x)), x); }

float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
unsigned short to_half(float value) { return std::bit_cast<unsigned short>(_Float16(value)); }

}  // namespace emulator
