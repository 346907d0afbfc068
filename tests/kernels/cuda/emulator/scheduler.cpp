// Runs a grid one block at a time, with each thread a fiber that gives way at barriers and shuffles.
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <random>

#include "runtime.h"

struct dim3 {
  unsigned x, y, z;
};

namespace emulator {

Moment now;

struct Launch {
  void (*invoke)(const long*);
  const long* words;
  const Buffer* buffers;
  int64_t argument_count, blocks_x, blocks_y, threads_x, threads_y, shared_bytes;
  const int64_t* block_order;
  int64_t block_count, seed;
};

namespace {

constexpr int warp_size = 32, max_threads = 1024, stack_bytes = 64 * 1024 + 192;  // odd, to spread the stacks over the cache

enum class State { unstarted, at_shuffle, at_barrier, finished };

// For __builtin_setjmp, which saves three words where the C library's saves and unwinds much more.
using Place = void* [5];

struct Fiber {
  Place start, resume;
  State state;
  const void* waiting_at;  // the call that it waits in
  unsigned offered, received;
  int distance;
  dim3 index;
};

Fiber fibers[max_threads];
alignas(16) char stacks[max_threads][stack_bytes];
Place scheduler, abandon;
const Launch* launch;
int64_t block;
dim3 this_block, block_extent, grid_extent;
char message[256];

// The builtin must not be in the function that set the place.
[[noreturn, gnu::noipa]] void jump(Place place) { __builtin_longjmp(place, 1); }

// swapcontext makes a system call at each switch, so it only starts the fibers and `jump` does the rest.
void fiber_main() {
  if (__builtin_setjmp(fibers[now.thread].start)) launch->invoke(launch->words);
  fibers[now.thread].state = State::finished;
  jump(scheduler);
}

void create_fiber(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&context, fiber_main, 0);
  now.thread = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void advance(int thread) {
  Fiber& fiber = fibers[now.thread = thread];
  if (!__builtin_setjmp(scheduler)) jump(fiber.state == State::unstarted ? fiber.start : fiber.resume);
}

void wait(State state, const void* call) {
  Fiber& fiber = fibers[now.thread];
  fiber.state = state;
  fiber.waiting_at = call;
  if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
}

// The state of these threads, which must all have stopped at the same place.
State common_state(int first, int count, const char* complaint) {
  const Fiber& leader = fibers[first];
  for (now.thread = first; now.thread < first + count; ++now.thread) {
    const Fiber& fiber = fibers[now.thread];
    const bool waits_elsewhere = fiber.state != State::finished && fiber.waiting_at != leader.waiting_at;
    if (fiber.state != leader.state || waits_elsewhere) fault("%s", complaint);
  }
  return leader.state;
}

// Runs a warp through its shuffles, until it reaches a barrier or the end.
void run_warp(int first, std::minstd_rand& random) {
  while (true) {
    const int scramble = random() % warp_size;
    for (int lane = 0; lane < warp_size; ++lane) advance(first + (lane ^ scramble));
    if (common_state(first, warp_size, "divergent warp: its threads wait in different places") !=
        State::at_shuffle) {
      return;
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.received = fibers[first + (lane ^ fiber.distance)].offered;
    }
  }
}

void run_block(int threads, std::minstd_rand& random) {
  int warps[max_threads / warp_size];
  const int count = threads / warp_size;
  for (int warp = 0; warp < count; ++warp) warps[warp] = warp;
  for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::unstarted;
  now.first_epoch_of_block = now.epoch + 1;
  do {
    ++now.epoch;
    std::shuffle(warps, warps + count, random);
    for (int i = 0; i < count; ++i) run_warp(warps[i] * warp_size, random);
  } while (common_state(0, threads, "divergent barrier: not every thread reaches it") == State::at_barrier);
}

}  // namespace

dim3 thread_index() { return fibers[now.thread].index; }
dim3 block_index() { return this_block; }
dim3 block_size() { return block_extent; }
dim3 grid_size() { return grid_extent; }

void barrier() { wait(State::at_barrier, __builtin_return_address(0)); }

unsigned shuffle_xor(unsigned mask, unsigned bits, int distance) {
  if (mask != ~0u || distance < 0 || distance >= warp_size) fault("a shuffle must span exactly one warp");
  Fiber& fiber = fibers[now.thread];
  fiber.offered = bits;
  fiber.distance = distance;
  wait(State::at_shuffle, __builtin_return_address(0));
  return fiber.received;
}

bool on_own_stack(const char* address) { return size_t(address - stacks[now.thread]) < stack_bytes; }

void fault(const char* format, ...) {
  const int length = snprintf(message, sizeof message, "block %ld, thread %d: ", block, now.thread);
  va_list values;
  va_start(values, format);
  vsnprintf(message + length, sizeof message - length, format, values);
  va_end(values);
  jump(abandon);
}

// Returns the first fault, or null.
extern "C" const char* run(const Launch* requested) {
  static int created = 0;
  launch = requested;
  const int threads = launch->threads_x * launch->threads_y;
  for (; created < threads; ++created) create_fiber(created);

  block_extent = {unsigned(launch->threads_x), unsigned(launch->threads_y), 1};
  grid_extent = {unsigned(launch->blocks_x), unsigned(launch->blocks_y), 1};
  for (unsigned i = 0; i < unsigned(threads); ++i) fibers[i].index = {i % block_extent.x, i / block_extent.x, 0};

  now = {};
  watch(launch->buffers, launch->argument_count, launch->shared_bytes);
  if (__builtin_setjmp(abandon)) {
    stop_watching();
    return message;
  }
  std::minstd_rand random(launch->seed);
  for (int64_t i = 0; i < launch->block_count; ++i) {
    block = launch->block_order[i];
    this_block = {unsigned(block % launch->blocks_x), unsigned(block / launch->blocks_x), 0};
    run_block(threads, random);
  }
  if (launch->block_count == launch->blocks_x * launch->blocks_y) check_outputs_are_complete();
  stop_watching();
  return nullptr;
}

}  // namespace emulator
