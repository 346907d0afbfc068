// Stands in for libcuda.so.1, so that the launcher can run through the real cuda-core where there is no GPU.
// It describes two cards, and prints a line of JSON for each kernel attribute and launch. It runs nothing.
#include <cuda.h>
#include <elf.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

namespace {

thread_local CUcontext current;
CUcontext context_of(CUdevice device) { return CUcontext(intptr_t(device + 1) << 12); }
CUdevice device_of(CUcontext context) { return (intptr_t(context) >> 12) - 1; }

template <class T, class Value>
CUresult answer(T* out, Value value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

CUresult attribute(int* out, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(out, device == 0 ? 9 : 8);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(out, device == 0 ? 132 : 108);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(out, (device == 0 ? 227 : 163) * 1024);
    default:
      return answer(out, 0);
  }
}

CUresult name(char* out, int length, CUdevice device) {
  snprintf(out, length, "Card %d", device);
  return CUDA_SUCCESS;
}

CUresult load_library(CUlibrary* out, const Elf64_Ehdr* cubin) {
  if (memcmp(cubin->e_ident, ELFMAG, SELFMAG) != 0) return CUDA_ERROR_INVALID_IMAGE;
  return answer(out, new std::string((const char*)cubin, cubin->e_shoff));
}

CUresult get_kernel(CUkernel* out, const std::string* library, const char* symbol) {
  if (library->find(std::string(symbol) + '\0') == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  return answer(out, strdup(symbol));
}

CUresult set_attribute(CUfunction_attribute which, int value, const char* kernel, CUdevice device) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  printf(R"({"kernel": "%s", "device": %d, "shared_limit": %d})"
         "\n",
         kernel, device, value);
  return CUDA_SUCCESS;
}

// The test's kernel has twelve parameters.
CUresult launch(const CUlaunchConfig* config, const char* kernel, const int64_t** parameters) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->blockDimX * config->blockDimY > 1024) return CUDA_ERROR_INVALID_VALUE;
  printf(R"({"kernel": "%s", "device": %d, "stream": %ld, "grid": [[%u, %u], [%u, %u], %u], "words": [)",
         kernel, device_of(current), intptr_t(config->hStream), config->gridDimX, config->gridDimY,
         config->blockDimX, config->blockDimY, config->sharedMemBytes);
  for (int i = 0; i < 12; ++i) printf("%s%ld", i ? ", " : "", *parameters[i]);
  puts("]}");
  return CUDA_SUCCESS;
}

const std::map<std::string, void*> functions = {
    {"cuInit", (void*)+[] { return CUDA_SUCCESS; }},
    {"cuDriverGetVersion", (void*)+[](int* out) { return answer(out, 13000); }},
    {"cuGetErrorName", (void*)+[](CUresult, const char** out) { return answer(out, "REFUSED"); }},
    {"cuGetErrorString", (void*)+[](CUresult, const char** out) { return answer(out, "refused"); }},
    {"cuDeviceGetCount", (void*)+[](int* out) { return answer(out, 2); }},
    {"cuDeviceGetName", (void*)name},
    {"cuDeviceGetAttribute", (void*)attribute},
    {"cuDevicePrimaryCtxRetain",
     (void*)+[](CUcontext* out, CUdevice of) { return answer(out, context_of(of)); }},
    {"cuDevicePrimaryCtxRelease", (void*)+[] { return CUDA_SUCCESS; }},
    {"cuCtxSetCurrent", (void*)+[](CUcontext context) { return answer(&current, context); }},
    {"cuCtxGetCurrent", (void*)+[](CUcontext* out) { return answer(out, current); }},
    {"cuLibraryLoadData", (void*)load_library},
    {"cuLibraryUnload", (void*)+[] { return CUDA_SUCCESS; }},
    {"cuLibraryGetKernel", (void*)get_kernel},
    {"cuKernelSetAttribute", (void*)set_attribute},
    {"cuLaunchKernelEx", (void*)launch},
};

// Any other call fails, synchronization included.
CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

CUresult cuGetProcAddress(const char* symbol, void** out, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  const auto found = functions.find(symbol);
  return answer(out, found == functions.end() ? (void*)unsupported : found->second);
}
