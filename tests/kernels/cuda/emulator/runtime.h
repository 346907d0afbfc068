// What the scheduler and the memory checker know of each other.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Buffer {
  const char* start;
  int64_t size;
  int64_t writable;
};

// An epoch is the time between two barriers of one block. Epochs count up from 1 through a launch.
struct Moment {
  uint32_t epoch;
  uint32_t first_epoch_of_block;
  int32_t thread;
};

extern Moment now;

bool on_own_stack(const char* address);

// Ends the launch with this message.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

void watch(const Buffer* arguments, int count, int64_t shared_bytes);
void check_outputs_are_complete();
void stop_watching();

}  // namespace emulator
