// A few tokens by any weight that no scheme takes, read once where it lies.
//
// A CTA computes 8 or 16 tokens by 16 channels. It expands a tile of the weight to float32, and
// each warp multiplies one fragment of that: float32 activations on the CUDA cores, and 16-bit ones
// in TF32, which holds them and any exponent range. The warps' accumulators are then added in
// order.
#include "cuda/convert/floats.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/common/scheme.h"
#include "cuda/matmul/generic/expand.cuh"
#include "cuda/ptx/mma.cuh"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

struct Params {
  Matmul product;
  /// The CTAs that share the tiles of tokens of one tile of channels.
  uint32_t token_ctas;
  const uint8_t* wanted;
};

/// Of a fragment, lane q of a quad has these columns, from 16q on, in the quad's two channels.
constexpr int kLaneColumns = kFragmentK / 4;

/// Some of a token's values, with zeros beyond its end. Tokens beyond the last repeat it.
template <class Element, int Count>
TB_DEVICE void load_x(const Matmul& product, int token, int column,
                      Chunk<Element> (&chunks)[Count]) {
  const uint8_t* row =
      product.x.data + min(token, static_cast<int>(product.m) - 1) * product.x.stride;
  const Element* from = reinterpret_cast<const Element*>(row) + column;
  const int left = static_cast<int>(product.k) - column;
  if (left >= Count * kChunk) {
#pragma unroll
    for (int i = 0; i < Count; ++i) chunks[i] = reinterpret_cast<const Chunk<Element>*>(from)[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < Count * kChunk; ++i) {
    Chunk<Element>& chunk = chunks[i / kChunk];
    uint32_t& word = chunk.words[i % kChunk / chunk.kPerWord];
    if (i % chunk.kPerWord == 0) word = 0;
    if (i < left) word |= uint32_t{from[i]} << (i % chunk.kPerWord * chunk.kBits);
  }
}

TB_DEVICE void load_weights(const ExpandedTile& tile, int column, float (&weights)[2][kChunk]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* from = &tile[accumulator_row(2 * half)][column % kExpandedColumns];
    memcpy(weights[half], __builtin_assume_aligned(from, 16), sizeof(weights[half]));
  }
}

/// One warp's accumulators.
struct Float32Products {
  static constexpr int kTokens = 8;

  float acc[kTokens][2] = {};

  TB_DEVICE void multiply(const Matmul& product, const ExpandedTile& tile, int first_token,
                          int column) {
    constexpr int kAtOnce = 2;
#pragma unroll 1
    for (int end = column + kLaneColumns; column < end; column += kChunk) {
      float weights[2][kChunk];
      load_weights(tile, column, weights);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token % kAtOnce == 0 && first_token + token >= product.m) break;
        Chunk<uint32_t> x[1];
        load_x(product, first_token + token, column, x);
#pragma unroll
        for (int i = 0; i < 2 * kChunk; ++i)
          acc[token][i % 2] =
              fmaf(float_of(x[0].words[i / 2]), weights[i % 2][i / 2], acc[token][i % 2]);
      }
    }
  }

  /// Calls `put(channel, token, sum)` once in the warp for each.
  template <class Put>
  TB_DEVICE void finish(const Put& put) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      float sum = acc[i / 2][i % 2] + __shfl_xor_sync(kAllLanes, acc[i / 2][i % 2], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (lane_index() % 4 == 0) put(accumulator_row(i % 2 * 2), i / 2, sum);
    }
  }
};

struct Tf32Products {
  static constexpr int kTokens = 16;

  float acc[kTokens / 8][4] = {};

  TB_DEVICE void multiply(const Matmul& product, const ExpandedTile& tile, int first_token,
                          int column) {
    const auto run = [&]<class Half>(Half) {
      if (first_token + 8 >= product.m)
        return multiply<Half, 1>(product, tile, first_token, column);
      multiply<Half, 2>(product, tile, first_token, column);
    };
    product.x.dtype == DType::bfloat16 ? run(BFloat16{}) : run(Float16{});
  }

  /// For so many times 8 tokens.
  template <class Half, int Eights>
  TB_DEVICE void multiply(const Matmul& product, const ExpandedTile& tile, int first_token,
                          int column) {
    using ptx::Tf32;
    Chunk<uint16_t> x[Eights][kLaneColumns / kChunk];
#pragma unroll
    for (int eight = 0; eight < Eights; ++eight)
      load_x(product, first_token + eight * 8 + lane_index() / 4, column, x[eight]);
#pragma unroll
    for (int chunk = 0; chunk < kLaneColumns / kChunk; ++chunk) {
      float weights[2][kChunk];
      load_weights(tile, column + chunk * kChunk, weights);
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) {
        const uint32_t a[4] = {Tf32::narrow(weights[0][i]), Tf32::narrow(weights[1][i]),
                               Tf32::narrow(weights[0][i + 1]), Tf32::narrow(weights[1][i + 1])};
#pragma unroll
        for (int eight = 0; eight < Eights; ++eight) {
          const float2 b = ptx::widen_pair<Half>(x[eight][chunk].words[i / 2]);
          ptx::mma(Tf32{}, acc[eight], a, bits_of(b.x), bits_of(b.y));
        }
      }
    }
  }

  template <class Put>
  TB_DEVICE void finish(const Put& put) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      put(accumulator_row(i), accumulator_column(i), acc[i / 4][i % 4]);
  }
};

/// The outputs from this one on, of one CTA.
struct Corner {
  int token;
  int channel;
};

template <class Products>
TB_DEVICE void multiply_tile(const Matmul& product, Corner corner) {
  extern __shared__ __align__(16) ExpandedTile shared[];
  ExpandedTile& tile = shared[0];
  const int first_own = threadIdx.x / kWarpSize * kFragmentK;
  Products products;
#pragma unroll 1
  for (int first = 0; first < product.k; first += kExpandedColumns) {
    const int column = first + first_own + lane_index() % 4 * kLaneColumns;
    TileExpander(product, corner.channel, tile).expand(first);
    if (first + first_own < product.k)
      products.multiply(product, tile, ptx::fresh(corner.token), column);
  }
  // A warp's accumulators take the place of its fragment.
  __syncwarp();
  products.finish(
      [&](int channel, int token, float sum) { tile[channel][first_own + token] = sum; });
  __syncthreads();
  const int token = threadIdx.x / kWarpRows;
  const int channel = threadIdx.x % kWarpRows;
  if (token < Products::kTokens && corner.token + token < product.m &&
      corner.channel + channel < product.n) {
    float sum = 0.0F;
    for (int warp = 0; warp < kExpandingWarps; ++warp)
      sum += tile[channel][warp * kFragmentK + token];
    reference::finish_element(product, corner.token + token, corner.channel + channel, sum);
  }
}

template <class Products>
__global__ void __launch_bounds__(kExpandingThreads, 2) gemv(const __grid_constant__ Params p) {
  const auto channel = static_cast<int>(blockIdx.x / p.token_ctas * kWarpRows);
  ptx::wait_and_launch_dependents();
  if (p.wanted != nullptr && p.wanted[channel / kWarpRows] == 0) return;
#pragma unroll 1
  for (int token = blockIdx.x % p.token_ctas * Products::kTokens; token < p.product.m;
       token += p.token_ctas * Products::kTokens)
    multiply_tile<Products>(p.product, {token, channel});
}

struct GroupedParams {
  Matmul product;
  TileScheduler scheduler;
};

template <class Products>
__global__ void __launch_bounds__(kExpandingThreads, 2)
    grouped_gemv(const __grid_constant__ GroupedParams p) {
  extern __shared__ __align__(16) ExpandedTile shared[];
  Matmul& product = *reinterpret_cast<Matmul*>(shared + 1);
  ptx::wait_and_launch_dependents();
  const GroupWork work = start_group(p.product, p.scheduler, Products::kTokens, kWarpRows, product);
  if (work.rows() > 0)
    multiply_tile<Products>(product, {work.tile.first_token, work.tile.first_channel});
}

int tokens_for(const Matmul& product) {
  return product.x.dtype == DType::float32 ? Float32Products::kTokens : Tf32Products::kTokens;
}

MatmulConfig choose(const Matmul& product, const Target& /*target*/) {
  return {tokens_for(product), kWarpRows};
}

void launch_grouped(const Matmul& product, const MatmulConfig& /*config*/, std::byte* /*scratch*/,
                    const Queue& queue) {
  const GroupedParams params{product, schedule_groups(product, choose(product, queue.target))};
  const Grid grid{params.scheduler.ctas(), kExpandingThreads,
                  sizeof(ExpandedTile) + sizeof(Matmul)};
  if (product.x.dtype == DType::float32)
    return launch<grouped_gemv<Float32Products>>(grid, params, queue);
  launch<grouped_gemv<Tf32Products>>(grid, params, queue);
}

}  // namespace

void launch_gemv(const Matmul& product, const uint8_t* wanted, const Queue& queue) {
  const int64_t token_ctas = wanted != nullptr ? 1 : ceil_div(product.m, tokens_for(product));
  const Grid grid{token_ctas * ceil_div(product.n, kWarpRows), kExpandingThreads,
                  sizeof(ExpandedTile)};
  const Params params{product, static_cast<uint32_t>(token_ctas), wanted};
  if (product.x.dtype == DType::float32) return launch<gemv<Float32Products>>(grid, params, queue);
  launch<gemv<Tf32Products>>(grid, params, queue);
}

constinit const MatmulKernel kGemvMatmul{
    .name = "cuda_gemv",
    .purpose = "the weight is read where it lies, and expanded to fp32 for a few tokens at a time",
    .row_alignment = sizeof(uint4),
    .takes_any_weight_rows = true,
    .widen_activations_to = DType::bfloat16,
    .folds_activation_scales = true,
    .accepts = [](const Matmul& product, const Target&) { return may_expand(product); },
    .choose = choose,
    .launch = [](const Matmul& product, const MatmulConfig&, std::byte*,
                 const Queue& queue) { launch_gemv(product, nullptr, queue); },
};

constinit const MatmulKernel kGroupedGemv{
    .name = "cuda_grouped_gemv",
    .purpose = "each group's weight is expanded to fp32 for a few of its tokens at a time",
    .row_alignment = sizeof(uint4),
    .widen_activations_to = DType::bfloat16,
    .folds_activation_scales = true,
    .accepts = [](const Matmul&, const Target&) { return true; },
    .choose = choose,
    .launch = launch_grouped,
};

}  // namespace tightbit::cuda
