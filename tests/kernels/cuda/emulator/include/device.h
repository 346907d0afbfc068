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

#define copysignf __builtin_copysignf
#define exp2f __builtin_exp2f
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define isfinite __builtin_isfinite
#define powf __builtin_powf
#define sqrt __builtin_sqrt
#define __log2f __builtin_log2f

extern "C" void* memcpy(void*, const void*, unsigned long);

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint4 __ldg(const uint4* address) { return *address; }
inline void __stwb(uint4* address, uint4 value) { *address = value; }
inline float rsqrtf(float a) { return 1 / sqrt(a); }

// The fast division gives up on the largest divisors, and so does this one.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.f : a * (1 / b); }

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

#define EXPORT_KERNEL(...)                                                    \
  extern "C" const char* signature() { return emulator::spell(__VA_ARGS__); } \
  extern "C" void invoke(const long* words) { emulator::call(__VA_ARGS__, words); }
