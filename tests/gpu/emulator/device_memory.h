// The emulated device's memory.
#pragma once

#include <cstddef>
#include <mutex>

#include "machine.h"

namespace emulator {

/// Whole pages, between two that fault.
class Pages {
 public:
  explicit Pages(size_t bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] char* begin() const { return first_; }
  [[nodiscard]] char* end() const { return first_ + bytes_; }
  void set_open(bool is_open) const;

 private:
  size_t bytes_;
  char* first_;
};

/// While it lives, this thread has the device to itself, and may touch its memory.
class Access {
 public:
  Access();
  ~Access();

 private:
  std::lock_guard<std::mutex> lock_;
};

enum Direction { kHostToDevice, kDeviceToHost, kDeviceToDevice };

Status allocate(void** memory, size_t bytes);
Status release(void* memory);
Status copy(void* to, const void* from, size_t bytes, Direction direction);
Status fill(void* to, int byte, size_t bytes);

}  // namespace emulator
