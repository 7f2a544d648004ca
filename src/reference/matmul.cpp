// The generic product: expand a small tile of each operand to fp32, whatever its format, and
// multiply the tiles.
#include <array>

#include "base/parallel.h"
#include "reference/elements.h"
#include "reference/kernels.h"

namespace tightbit::reference {
namespace {

constexpr int kTile = 32;
constexpr int kDepth = 64;

/// [column][row], so that the innermost loop runs over independent sums.
using Tile = std::array<std::array<float, kTile>, kDepth>;

void expand(const Matmul& product, const Operand& operand, const Region& region, Tile& tile) {
  for (int row = 0; row < region.shape.rows; ++row) {
    for (int column = 0; column < region.shape.columns; ++column) {
      const Position at{0, region.first.row + row, region.first.column + column};
      tile[column][row] = operand.is_gguf() ? block_value(product, at.row, at.column)
                                            : summand(product, operand, at.row, at.column);
    }
  }
}

template <class Sum>
void multiply_tile(const Matmul& product, int64_t first_token, int64_t first_channel) {
  const int64_t tokens = min_of<int64_t>(kTile, product.m - first_token);
  const int64_t channels = min_of<int64_t>(kTile, product.n - first_channel);
  std::array<std::array<Sum, kTile>, kTile> sums{};
  Tile x{};
  Tile w{};
  for (int64_t k = 0; k < product.k; k += kDepth) {
    const int64_t depth = min_of<int64_t>(kDepth, product.k - k);
    expand(product, product.x, {{0, first_token, k}, {1, tokens, depth}}, x);
    expand(product, product.w, {{0, first_channel, k}, {1, channels, depth}}, w);
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < depth; ++column) {
        for (int channel = 0; channel < kTile; ++channel) {
          sums[token][channel] += x[column][token] * w[column][channel];
        }
      }
    }
  }
  for (int token = 0; token < tokens; ++token) {
    for (int channel = 0; channel < channels; ++channel) {
      finish_element(product, first_token + token, first_channel + channel, sums[token][channel]);
    }
  }
}

void launch(const Matmul& product, const MatmulConfig& /*config*/, std::byte* /*scratch*/,
            const Queue& queue) {
  const int64_t channel_tiles = ceil_div(product.n, kTile);
  const int64_t tiles = ceil_div(product.m, kTile) * channel_tiles;
  const auto multiply = product.has_integer_sums() ? multiply_tile<double> : multiply_tile<float>;
  parallel_for_each(*queue.executor, tiles, kTile * product.k, [&](int64_t tile) {
    multiply(product, tile / channel_tiles * kTile, tile % channel_tiles * kTile);
  });
}

}  // namespace

constinit const MatmulKernel kMatmul{
    .name = "cpu_generic",
    .purpose = "no tuned kernel takes this pair of operands, so tiles are expanded to fp32",
    .is_generic = true,
    .accepts = [](const Matmul&, const Target&) { return true; },
    .choose = [](const Matmul&, const Target&) { return MatmulConfig{kTile, kTile}; },
    .launch = launch,
};

}  // namespace tightbit::reference
