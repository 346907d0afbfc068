// As much of CUDA's device language as the kernels use, for g++. It includes no standard header, because
// they would take longer to parse than a kernel does.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulator {
dim3 thread_index();
dim3 block_index();
dim3 block_size();
dim3 grid_size();
void barrier();
unsigned shuffle_xor(unsigned mask, unsigned bits, int distance);

float fast_divide(float dividend, float divisor);
float fast_log2(float x);
float exp2(float x);
float pow(float x, float exponent);
float rsqrt(float x);
}  // namespace emulator

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__  // only the dynamic kind: the runtime defines `shared_memory`

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define gridDim emulator::grid_size()
#define __syncthreads emulator::barrier
#define __shfl_xor_sync emulator::shuffle_xor

#define __fdividef emulator::fast_divide
#define __log2f emulator::fast_log2
#define exp2f emulator::exp2
#define powf emulator::pow
#define rsqrtf emulator::rsqrt

#define copysignf __builtin_copysignf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define isfinite __builtin_isfinite
#define sqrt __builtin_sqrt

extern "C" void* memcpy(void*, const void*, unsigned long);

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint4 __ldg(const uint4* address) { return *address; }
inline void __stwb(uint4* address, uint4 value) { *address = value; }

namespace emulator {

template <int... I>
struct Indices {};

// The cast compiles only for parameters of eight bytes, which is all that the launcher can pass.
template <class... Parameter, int... I>
[[gnu::no_sanitize_thread]] void call(void (*kernel)(Parameter...), const long* words, Indices<I...>) {
  kernel(__builtin_bit_cast(Parameter, words[I])...);
}

template <class... Parameter>
void call(void (*kernel)(Parameter...), const long* words) {
  call(kernel, words, Indices<__integer_pack(sizeof...(Parameter))...>{});
}

template <class... Parameter>
const char* spell(void (*)(Parameter...)) {
  return __PRETTY_FUNCTION__;
}

}  // namespace emulator

#define EXPORT_KERNEL(number, ...)                                                     \
  extern "C" const char* signature_##number() { return emulator::spell(__VA_ARGS__); } \
  extern "C" void invoke_##number(const long* words) { emulator::call(__VA_ARGS__, words); }
