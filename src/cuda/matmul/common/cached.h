// Keeps the results of the cost model's searches, which take longer than a launch.
#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace tightbit::cuda {

/// `find()` for the first call with that key, from that place, on this thread.
template <std::size_t Size, class Find>
auto cached(const std::array<int64_t, Size>& key, const Find& find) {
  constexpr std::size_t kMostCached = 4096;
  thread_local std::map<std::array<int64_t, Size>, decltype(find())> cache;
  if (const auto found = cache.find(key); found != cache.end()) return found->second;
  if (cache.size() >= kMostCached) cache.clear();
  return cache[key] = find();
}

}  // namespace tightbit::cuda
