#pragma once

namespace tightbit::cuda {

/// Of a table in shared memory that gives, for each byte of two NF4 codes, the pair of their
/// levels. Each lane has a copy in a bank of its own, so no lookup conflicts with another.
inline constexpr int kNf4TableBytes = 256 * 32 * 4;

}  // namespace tightbit::cuda
