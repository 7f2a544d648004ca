// Numbers of tokens at which a CPU's products change in kind. The dense kernels follow them, and a
// grouped product divides its work and sizes its workspace by them.
#pragma once

namespace tightbit::cpu {

/// Reading a weight takes about as long as multiplying it by this many tokens.
inline constexpr int kTokensPerRead = 4;
/// Beyond this many, no decode kernel takes a product, and the workspace only grows with them.
inline constexpr int kMaxDecodeTokens = 32;
/// The accumulators of this many stay in a second-level cache.
inline constexpr int kUsualWorkTokens = 512;

}  // namespace tightbit::cpu
