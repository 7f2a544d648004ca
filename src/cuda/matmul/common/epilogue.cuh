// From finished accumulators to outputs.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/tile_scheduler.h"
#include "cuda/ptx/arithmetic.cuh"

namespace tightbit::cuda {

/// What the epilogue needs of a tile's rows and columns. Kernels fetch it into shared memory while
/// the mainloop runs, so that the epilogue waits for no global load.
template <int Tokens, int Channels>
struct alignas(16) EpilogueOperands {
  float channel_factor[Channels];
  float bias[Channels];
  float token_factor[Tokens];

  /// `threads` threads share the work.
  TB_DEVICE void fetch(const Matmul& product, const Tile& tile, int thread, int threads) {
    fetch_of_weight(product, tile, thread, threads);
    fetch_rest(product, tile, thread, threads);
  }

  /// Starts on the part that a packed weight has ready early.
  TB_DEVICE void fetch_of_weight(const Matmul& product, const Tile& tile, int thread, int threads) {
#pragma unroll 1
    for (int i = thread; i < tile.channels; i += threads)
      start_factor(product.w, min_of<int64_t>(tile.first_channel + i, product.n - 1),
                   channel_factor[i]);
  }

  TB_DEVICE void fetch_rest(const Matmul& product, const Tile& tile, int thread, int threads) {
#pragma unroll 1
    for (int i = thread; i < tile.tokens; i += threads)
      start_factor(product.x, min_of<int64_t>(tile.first_token + i, product.m - 1),
                   token_factor[i]);
    const auto bias_at = [&](int i) {
      return product.bias.at(min_of<int64_t>(tile.first_channel + i, product.n - 1));
    };
#pragma unroll 1
    for (int i = 2 * thread; i < tile.channels; i += 2 * threads)
      *reinterpret_cast<float2*>(bias + i) = {bias_at(i), bias_at(i + 1)};
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

 private:
  /// There may be only one warp for all the scales, so the usual kind, a single float32, is copied
  /// without a wait.
  TB_DEVICE static void start_factor(const Operand& operand, int64_t row, float& to) {
    const ScaleTable& table =
        operand.row_scale.present() ? operand.row_scale : operand.global_scale;
    if (operand.row_scale.present() != operand.global_scale.present() &&
        table.entries.coding == ScaleCoding::float32) {
      ptx::cp_async(&to,
                    static_cast<const float*>(table.data) + table.row_offset(table.block_row(row)));
    } else {
      to = operand.factor(row);
    }
  }
};

TB_DEVICE uint32_t narrow_pair(DType dtype, float first, float second) {
  return dtype == DType::bfloat16 ? ptx::narrow_pair<BFloat16>(first, second)
                                  : ptx::narrow_pair<Float16>(first, second);
}

/// Writes one output, if the product has it.
TB_DEVICE void store_output(const Matmul& product, int token, int channel, float value) {
  if (token >= product.m || channel >= product.n) return;
  const Output& out = product.out;
  const int64_t index = token * out.stride + channel;
  if (out.dtype == DType::float32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] =
        static_cast<uint16_t>(narrow_pair(out.dtype, value, 0));
  }
}

inline constexpr int kQuadChannels = 4;

/// The accumulators of one token for four neighbouring channels.
template <class Acc>
struct alignas(16) Quad {
  Acc acc[kQuadChannels];

  TB_DEVICE void add(const Quad& other) {
#pragma unroll
    for (int i = 0; i < kQuadChannels; ++i) acc[i] += other.acc[i];
  }
};

/// Out of line, as few products have zero points.
__device__ __noinline__ inline float4 without_zero_points(const Matmul& product, Quad<int32_t> quad,
                                                          int token, int channel) {
  const IntegerOffset offset = product.token_offset(token);
  const auto corrected = [&](int i) {
    return product.corrected(quad.acc[i], offset,
                             product.channel_offset(min_of<int64_t>(channel + i, product.n - 1)));
  };
  return {corrected(0), corrected(1), corrected(2), corrected(3)};
}

template <class Half>
TB_DEVICE uint2 narrow_quad(float4 values) {
  return {ptx::narrow_pair<Half>(values.x, values.y), ptx::narrow_pair<Half>(values.z, values.w)};
}

/// A tile's accumulators in shared memory as [token][channel], for kernels whose warps hold
/// channels as rows. Turning them this way round makes the stores to global memory contiguous.
template <class Acc>
class AccumulatorTile {
 public:
  TB_HD static constexpr int bytes(int tokens, int channels) {
    return tokens * pitch(channels) * sizeof(Acc);
  }

  TB_DEVICE AccumulatorTile(void* memory, const Tile& tile)
      : acc_(static_cast<Acc*>(memory)), tile_(tile) {}

  /// A warp's accumulators, which start at that token and channel of the tile.
  template <int Count>
  TB_DEVICE void put(const Acc (&acc)[Count], int token, int channel) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i > 0 && i / 4 * 8 >= tile_.tokens) return;
      *at(token + accumulator_column(i), channel + accumulator_row(i)) = acc[i];
    }
  }

  [[nodiscard]] TB_DEVICE const Quad<Acc>& quad(int token, int channel) const {
    return *reinterpret_cast<const Quad<Acc>*>(at(token, channel));
  }

 private:
  /// The padding spreads the lanes of `put` over all the banks.
  TB_HD static constexpr int pitch(int channels) { return channels + 4; }
  [[nodiscard]] TB_DEVICE Acc* at(int token, int channel) const {
    return acc_ + token * pitch(tile_.channels) + channel;
  }

  Acc* acc_;
  Tile tile_;
};

/// A thread's share of a tile's quads: one place among the channels, in every so many tokens.
class QuadShare {
 public:
  struct Team {
    int thread;
    /// A multiple of the quads in a row of the tile, which are a power of two.
    int threads;
  };

  int channel;
  int first_token;
  int token_step;
  /// Zero if its channels lie outside the product.
  int tokens;

  TB_DEVICE QuadShare(const Matmul& product, const Tile& tile, const Team& team) {
    const int row_quads = tile.channels / kQuadChannels;
    const int row_bits = __ffs(row_quads) - 1;
    channel = (team.thread & (row_quads - 1)) * kQuadChannels;
    first_token = team.thread >> row_bits;
    token_step = team.threads >> row_bits;
    tokens = tile.first_channel + channel < product.n
                 ? min(tile.tokens, static_cast<int>(product.m) - tile.first_token)
                 : 0;
  }
};

/// Writes the outputs of one token for four neighbouring channels, at any alignment or edge.
__device__ __noinline__ inline void store_each(const Matmul& product, int token, int channel,
                                               float4 values) {
  store_output(product, token, channel, values.x);
  store_output(product, token, channel + 1, values.y);
  store_output(product, token, channel + 2, values.z);
  store_output(product, token, channel + 3, values.w);
}

/// Adds up a tile's parts in their order, and writes a thread's share of its outputs.
template <class Operands>
class TileWriter {
 public:
  /// Needs the operands, but not yet the accumulators.
  TB_DEVICE TileWriter(const Matmul& product, const Tile& tile, const Operands& operands,
                       const QuadShare::Team& team)
      : product_(product),
        operands_(operands),
        share_(product, tile, team),
        first_row_(tile.first_token),
        column_(tile.first_channel + share_.channel),
        factors_(*reinterpret_cast<const float4*>(operands.channel_factor + share_.channel)),
        bias_(*reinterpret_cast<const float4*>(operands.bias + share_.channel)) {
    const Output& out = product.out;
    const int size = out.dtype == DType::float32 ? sizeof(float) : sizeof(uint16_t);
    has_zero_points_ = product.has_zero_points();
    row_bytes_ = out.stride * size;
    corner_ = static_cast<uint8_t*>(out.data) + first_row_ * row_bytes_ + column_ * size;
    const bool is_whole =
        column_ + kQuadChannels <= product.n &&
        ((reinterpret_cast<uintptr_t>(corner_) | row_bytes_) & (kQuadChannels * size - 1)) == 0;
    whole_as_ = is_whole ? out.dtype : DType::uint8;
  }

  /// `part_of(index)(token, channel)` loads a quad.
  template <class Acc, int TokensAtOnce, int PartsAtOnce, class PartOf>
  TB_DEVICE void write(int parts, const PartOf& part_of) const {
#pragma unroll 1
    for (int first = share_.first_token; first < share_.tokens;
         first += TokensAtOnce * share_.token_step) {
      const auto token_of = [&](int i) {
        return i == 0 ? first : min(first + i * share_.token_step, share_.tokens - 1);
      };
      Quad<Acc> acc[TokensAtOnce] = {};
#pragma unroll 1
      for (int index = 0; index < parts; index += PartsAtOnce) {
        Quad<Acc> loaded[PartsAtOnce][TokensAtOnce] = {};
#pragma unroll
        for (int part = 0; part < PartsAtOnce; ++part) {
          if (part > 0 && index + part >= parts) continue;
          const auto load = part_of(index + part);
#pragma unroll
          for (int i = 0; i < TokensAtOnce; ++i)
            loaded[part][i] = load(token_of(i), share_.channel);
        }
#pragma unroll
        for (int i = 0; i < PartsAtOnce * TokensAtOnce; ++i)
          acc[i % TokensAtOnce].add(loaded[i / TokensAtOnce][i % TokensAtOnce]);
      }
      float4 values[TokensAtOnce];
      widen(acc, token_of, values);
#pragma unroll
      for (int i = 0; i < TokensAtOnce; ++i) {
        const float factor = operands_.token_factor[token_of(i)];
        values[i] = {apply_epilogue(values[i].x, factor, factors_.x, bias_.x),
                     apply_epilogue(values[i].y, factor, factors_.y, bias_.y),
                     apply_epilogue(values[i].z, factor, factors_.z, bias_.z),
                     apply_epilogue(values[i].w, factor, factors_.w, bias_.w)};
      }
      store(values, first);
    }
  }

 private:
  /// Takes out any zero points too.
  template <class Acc, int Count, class TokenOf>
  TB_DEVICE void widen(const Quad<Acc> (&quads)[Count], const TokenOf& token_of,
                       float4 (&values)[Count]) const {
    if constexpr (std::is_integral_v<Acc>) {
      if (__builtin_expect(has_zero_points_, 0)) {
#pragma unroll
        for (int i = 0; i < Count; ++i)
          values[i] = without_zero_points(product_, quads[i], first_row_ + token_of(i), column_);
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Acc(&acc)[kQuadChannels] = quads[i].acc;
      values[i] = {static_cast<float>(acc[0]), static_cast<float>(acc[1]),
                   static_cast<float>(acc[2]), static_cast<float>(acc[3])};
    }
  }

  /// It branches once for all the tokens, so that their instructions overlap.
  template <int Count>
  TB_DEVICE void store(const float4 (&values)[Count], int first) const {
    const auto for_each = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const int token = first + i * share_.token_step;
        body(values[i], token, i == 0 || token < share_.tokens);
      }
    };
    const auto store_as = [&](const auto& convert) {
      for_each([&](float4 quad, int token, bool exists) {
        const auto stored = convert(quad);
        auto* to =
            reinterpret_cast<std::remove_const_t<decltype(stored)>*>(corner_ + token * row_bytes_);
        if (exists) *to = stored;
      });
    };
    if (whole_as_ == DType::bfloat16) {
      store_as(narrow_quad<BFloat16>);
    } else if (whole_as_ == DType::float16) {
      store_as(narrow_quad<Float16>);
    } else if (whole_as_ == DType::float32) {
      store_as([](float4 quad) { return quad; });
    } else {
      for_each([&](float4 quad, int token, bool exists) {
        if (exists) store_each(product_, first_row_ + token, column_, quad);
      });
    }
  }

  const Matmul& product_;
  const Operands& operands_;
  QuadShare share_;
  int first_row_;
  int column_;
  float4 factors_;
  float4 bias_;
  int64_t row_bytes_;
  uint8_t* corner_;
  bool has_zero_points_;
  /// The outputs' type if one store takes four of them, and otherwise uint8.
  DType whole_as_;
};

}  // namespace tightbit::cuda
