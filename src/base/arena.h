#pragma once

#include <cstddef>
#include <span>

#include "base/bits.h"

namespace tightbit {

/// Hands out consecutive, aligned pieces of a workspace. Without memory it only counts, so the code
/// that lays a workspace out is also the code that sizes it.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 128;

  Arena() = default;
  explicit Arena(std::span<std::byte> memory) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    if (!memory.empty()) base_ = memory.data() + (round_up(address, kAlignment) - address);
  }

  /// Null while counting.
  template <class T = std::byte>
  T* take(int64_t count) {
    std::byte* piece = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(piece);
  }

  /// Never null, for a step whose planning checks addresses, and reads none.
  std::byte* take_or_placeholder(int64_t bytes) {
    alignas(kAlignment) static std::byte placeholder;
    std::byte* piece = take(bytes);
    return piece != nullptr ? piece : &placeholder;
  }

  /// The size of a workspace, at any alignment, that holds all that was taken.
  [[nodiscard]] std::size_t required_bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace tightbit
