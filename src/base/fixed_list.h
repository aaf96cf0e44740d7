// A list whose items never move, and that allocates nothing while it is short.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace oarlock {

template <class T, size_t kShort>
class FixedList {
 public:
  /// It must never get more items than `capacity`.
  explicit FixedList(size_t capacity)
      : long_(capacity > kShort ? new std::byte[capacity * sizeof(T)] : nullptr),
        items_(reinterpret_cast<T*>(long_ ? long_.get() : short_)) {}
  FixedList(const FixedList&) = delete;
  FixedList& operator=(const FixedList&) = delete;
  ~FixedList() { std::destroy_n(items_, size_); }

  template <class... Arguments>
  T& add(Arguments&&... arguments) {
    T* item = new (items_ + size_) T{std::forward<Arguments>(arguments)...};
    ++size_;
    return *item;
  }

  [[nodiscard]] T* data() const { return items_; }
  T& operator[](size_t place) const { return items_[place]; }
  [[nodiscard]] T& back() const { return items_[size_ - 1]; }

 private:
  alignas(T) std::byte short_[kShort * sizeof(T)];
  std::unique_ptr<std::byte[]> long_;
  T* items_;
  size_t size_ = 0;
};

}  // namespace oarlock
