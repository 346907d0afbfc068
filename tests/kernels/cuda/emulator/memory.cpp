// Checks every load and store of a kernel before it happens.
//
// Kernels are compiled with -fsanitize=thread,alignment but not linked to the sanitizers' libraries, so the
// compiler's calls arrive here.
#include <sys/mman.h>

#include <cstdio>
#include <initializer_list>

#include "runtime.h"

constexpr int64_t max_shared_bytes = 256 * 1024;
alignas(16) char shared_memory[max_shared_bytes];

namespace emulator {
namespace {

constexpr int granule = 2;  // bytes of the smallest element
constexpr int several_threads = -1;

struct Access {
  uint32_t epoch;  // 0 if there was none
  int32_t thread;

  bool in_this_block() const { return epoch >= now.first_epoch_of_block; }
  bool in_another_block() const { return epoch != 0 && !in_this_block(); }
  bool concurrent() const { return epoch == now.epoch && thread != now.thread; }
};

struct History {
  Access write, read;
};

struct Region : Buffer {
  char name[32];
  History* history;  // of each granule, where the region is writable
  bool was_read, was_written;

  bool shared() const { return start == shared_memory; }
  size_t history_bytes() const { return size / granule * sizeof(History); }
  // Each block has its own shared memory, but nothing orders two blocks' use of global memory.
  bool races_with(Access other) const {
    return other.concurrent() || (!shared() && other.in_another_block());
  }
};

Region regions[64];
int region_count;

Region& add_region(const Buffer& buffer) {
  Region& region = regions[region_count++] = {buffer};
  if (buffer.writable) {
    // Pages that no access touches cost nothing, so a test may pass a huge tensor and run a few blocks.
    const int lazily = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    region.history = (History*)mmap(nullptr, region.history_bytes(), PROT_READ | PROT_WRITE, lazily, -1, 0);
  }
  return region;
}

Region& region_of(const char* address, int64_t size, const char* verb) {
  for (int i = 0; i < region_count; ++i) {
    Region& region = regions[i];
    if (address >= region.start && address + size <= region.start + region.size) return region;
  }
  fault("out of bounds: a %s of %ld bytes lies in no argument, nor in shared memory", verb, size);
}

[[gnu::noinline]] void check_read(const char* address, int64_t size) {
  Region& region = region_of(address, size, "read");
  if (!region.writable) return;
  region.was_read = true;
  for (int64_t at = address - region.start, end = at + size; at < end; at += granule) {
    auto& [write, read] = region.history[at / granule];
    if (region.races_with(write))
      fault("race: reads byte %ld of %s, which another thread writes", at, region.name);
    if (region.shared() && !write.in_this_block())
      fault("race: reads byte %ld of %s before any write", at, region.name);
    if (read.concurrent()) read.thread = several_threads;
    if (!region.races_with(read)) read = {now.epoch, now.thread};
  }
}

[[gnu::noinline]] void check_write(const char* address, int64_t size) {
  Region& region = region_of(address, size, "write");
  if (!region.writable) fault("writes to %s, which is const", region.name);
  region.was_written = true;
  for (int64_t at = address - region.start, end = at + size; at < end; at += granule) {
    auto& [write, read] = region.history[at / granule];
    if (region.races_with(write) || region.races_with(read)) {
      fault("race: writes byte %ld of %s, which another thread uses", at, region.name);
    }
    write = {now.epoch, now.thread};
  }
}

}  // namespace

void watch(const Buffer* arguments, int count, int64_t shared_bytes) {
  region_count = 0;
  if (shared_bytes) sprintf(add_region({shared_memory, shared_bytes, true}).name, "shared memory");
  // Writable ones first, so that a tensor that is passed twice is still checked for races.
  for (const bool writable : {true, false}) {
    for (int i = 0; i < count; ++i) {
      if (arguments[i].size && arguments[i].writable == writable) {
        sprintf(add_region(arguments[i]).name, "argument %d", i);
      }
    }
  }
}

// An argument that is written but never read is an output, fresh from torch.empty.
void check_outputs_are_complete() {
  for (int i = 0; i < region_count; ++i) {
    const Region& region = regions[i];
    if (region.shared() || region.was_read || !region.was_written) continue;
    for (int64_t at = 0; at < region.size; at += granule) {
      if (!region.history[at / granule].write.epoch)
        fault("byte %ld of %s was never written", at, region.name);
    }
  }
}

void stop_watching() {
  for (int i = 0; i < region_count; ++i) {
    if (regions[i].writable) munmap(regions[i].history, regions[i].history_bytes());
  }
}

}  // namespace emulator

// Most accesses of unoptimized code go to its own stack, and return at once.
#define CHECK(kind, size) \
  if (!emulator::on_own_stack(address)) emulator::check_##kind(address, size)
#define HOOKS(size)                                                  \
  void __tsan_read##size(const char* address) { CHECK(read, size); } \
  void __tsan_write##size(const char* address) { CHECK(write, size); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(const char* address, int64_t size) { CHECK(read, size); }
void __tsan_write_range(const char* address, int64_t size) { CHECK(write, size); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(const void*, const char* address) {
  emulator::fault("misaligned access at %p", address);
}
}
