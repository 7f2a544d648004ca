// The epilogue of a grouped product that feeds an expert's activation. It writes the activation's
// results, so the projections never reach global memory.
//
// Where the gate is the first half of the channels, a cluster holds a tile of it and the matching
// tile of the up projection, each with its split-K CTAs:
//
//   rank   0 ... split_k - 1 | split_k ... 2 * split_k - 1
//          gate              | up
//
// Every CTA then takes a share of the outputs, and reads both tiles' parts in a fixed order.
#pragma once

#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/groups.h"
#include "numeric/activation.h"

namespace tightbit::cuda::decode {

/// Each half of the channels must start a panel. This also keeps every store whole and aligned.
inline bool can_activate(const Matmul& product) {
  const bool has_halves = product.groups.activation.gate == Activation::Gate::first_half;
  return product.n % (fragments::kTileRows * (has_halves ? 2 : 1)) == 0 &&
         !(product.has_integer_sums() && product.has_zero_points());
}

/// Where each CTA of the cluster has its part of a tile.
struct SharedTile {
  /// An AccumulatorTile for each slice of K.
  SharedAddress accumulators;
  SharedAddress channel_factors;
  SharedAddress bias;
  const float* token_factors;
  int split_k;
  int k_slices;
};

/// Four neighbouring channels of the tile whose CTAs start at that rank.
template <class Acc>
class ClusterQuads {
 public:
  TB_DEVICE ClusterQuads(const SharedTile& shared, const Tile& tile, int first_rank, int channel)
      : shared_(shared),
        tile_(tile),
        first_rank_(first_rank),
        accumulators_(shared.accumulators + channel * sizeof(Acc)),
        factors_(load<float>(shared.channel_factors + channel * sizeof(float), 0)),
        bias_(load<float>(shared.bias + channel * sizeof(float), 0)) {}

  /// What the plain epilogue would write, before rounding.
  [[nodiscard]] TB_DEVICE Quad<float> outputs(int token) const {
    Quad<Acc> sum = {};
#pragma unroll 1
    for (int split = 0; split < shared_.split_k; ++split) {
#pragma unroll 1
      for (int slice = 0; slice < shared_.k_slices; ++slice) {
        const int row = slice * tile_.tokens + token;
        sum.add(load<Acc>(accumulators_ + AccumulatorTile<Acc>::bytes(row, tile_.channels), split));
      }
    }
    Quad<float> values;
#pragma unroll
    for (int i = 0; i < kQuadChannels; ++i) {
      values.acc[i] = apply_epilogue(static_cast<float>(sum.acc[i]), shared_.token_factors[token],
                                     factors_.acc[i], bias_.acc[i]);
    }
    return values;
  }

 private:
  template <class T>
  [[nodiscard]] TB_DEVICE Quad<T> load(SharedAddress own, int split) const {
    return __builtin_bit_cast(Quad<T>,
                              ptx::load_from_cluster(ptx::map_to_cta(own, first_rank_ + split)));
  }

  const SharedTile& shared_;
  const Tile& tile_;
  int first_rank_;
  SharedAddress accumulators_;
  Quad<float> factors_;
  Quad<float> bias_;
};

/// Out of line, since it is the same for every mainloop.
template <class Acc>
__device__ __noinline__ void write_activated(const Matmul& product, Tile tile, SharedTile shared) {
  const Activation activation = product.groups.activation;
  const Output out = product.out;
  const int tiles = gated_tiles(product.groups);
  const int rank = ptx::cluster_rank();
  const auto width = static_cast<int>(product.n / tiles);
  if (rank >= shared.split_k) tile.first_channel -= width;
  const auto threads = static_cast<int>(blockDim.x);
  const QuadShare share(
      product, tile,
      {rank * threads + static_cast<int>(threadIdx.x), tiles * shared.split_k * threads});
  const int column = tile.first_channel + share.channel;
  if (column >= width) return;

  const ClusterQuads<Acc> gates(shared, tile, 0, share.channel);
  const ClusterQuads<Acc> ups(shared, tile, (tiles - 1) * shared.split_k, share.channel);
#pragma unroll 1
  for (int token = share.first_token; token < share.tokens; token += share.token_step) {
    const auto store_pair = [&](int to, float2 gate, float2 up) {
      const float first = activate<ScalarMath>(activation, gate.x, up.x);
      const float second = activate<ScalarMath>(activation, gate.y, up.y);
      const int64_t pair = ((tile.first_token + token) * out.stride + to) / 2;
      if (out.dtype == DType::float32) {
        static_cast<float2*>(out.data)[pair] = {first, second};
      } else {
        static_cast<uint32_t*>(out.data)[pair] = narrow_pair(out.dtype, first, second);
      }
    };
    const Quad<float> g = gates.outputs(token);
    if (activation.gate == Activation::Gate::even_rows) {
      store_pair(column / 2, {g.acc[0], g.acc[2]}, {g.acc[1], g.acc[3]});
      continue;
    }
    const Quad<float> u = tiles == 2 ? ups.outputs(token) : g;
    store_pair(column, {g.acc[0], g.acc[1]}, {u.acc[0], u.acc[1]});
    store_pair(column + 2, {g.acc[2], g.acc[3]}, {u.acc[2], u.acc[3]});
  }
}

}  // namespace tightbit::cuda::decode
