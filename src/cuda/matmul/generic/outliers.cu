#include "cuda/convert/floats.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/scheme.h"
#include "cuda/matmul/generic/outliers.h"

namespace tightbit::cuda {
namespace {

/// A token's values stay in the registers of one CTA.
constexpr int kThreadChunks = 4;
constexpr int kMaxThreads = 1024;
constexpr int kMaxColumns = kMaxThreads * kThreadChunks * kChunk;
constexpr int kGatherThreads = 256;

/// An outlier is more than this many times the typical magnitude: 6.4 sigmas of a normal
/// distribution.
constexpr float kOutlierRatio = 8.0F;
constexpr float kLargestLow = 127.0F;
constexpr float kLargestCode = 256 * kLargestLow + kLargestLow;

struct Params {
  Operand x;
  const uint8_t* w;
  int64_t w_stride;
  int m;
  int n;
  int k;
  /// K, in whole K tiles: the stride of both limbs. That of the gathered weight is half as much.
  int pitch;
  float* scales;
  uint8_t* low;
  uint8_t* high;
  uint8_t* gathered;
  /// A bit for each column with a high limb, and then the number of K tiles that those take. If it
  /// is null, `low` gets both limbs, as the decode kernel takes them.
  uint32_t* marks;

  [[nodiscard]] TB_HD int mark_words() const { return pitch / kWarpSize; }
};

/// The code plus 128, in the low 16 bits: the high limb, and the low one with its sign flipped.
TB_DEVICE uint32_t biased_code(float value, float inverse_scale) {
  return bits_of(fmaf(value, inverse_scale, 0x1.8p23F + 128.0F));
}

/// In a fixed order.
TB_DEVICE float sum_in_block(float value, float (&of_warp)[kWarpSize]) {
  const auto in_warp = [](float sum) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };
  value = in_warp(value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return in_warp(lane_index() < blockDim.x / kWarpSize ? of_warp[lane_index()] : 0.0F);
}

/// `sum` is that of all magnitudes, and `typical` their mean without the outliers of a first guess.
TB_DEVICE float scale_for(float largest, float sum, float typical) {
  // The codes' magnitudes then add up to 2^23 and their rounding, so no accumulator overflows.
  const float least = fmaxf(largest / kLargestCode, sum * 0x1p-23F);
  const float scale =
      fminf(fmaxf(kOutlierRatio * typical / kLargestLow, least), largest / kLargestLow);
  return is_finite(largest) ? fmaxf(scale, 0x1p-120F) : float_of(kFloatNanBits);
}

template <class Float>
__global__ void __launch_bounds__(kMaxThreads) quantize_tokens(const __grid_constant__ Params p) {
  __shared__ float partial_sums[2][kWarpSize];
  const auto* row = reinterpret_cast<const FloatChunk<Float>*>(p.x.data + blockIdx.x * p.x.stride);
  const auto index = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x); };
  ptx::launch_dependents_and_wait();
  FloatChunk<Float> chunks[kThreadChunks] = {};
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    if (index(i) * kChunk < p.k) chunks[i] = row[index(i)];
  }
  const auto sum_up_to = [&](float limit, float (&memory)[kWarpSize]) {
    float sum = 0.0F;
#pragma unroll
    for (const FloatChunk<Float>& chunk : chunks) {
      float values[kChunk];
      widen<Float>(chunk, values);
#pragma unroll
      for (const float value : values) sum += fabsf(value) > limit ? 0.0F : fabsf(value);
    }
    return sum_in_block(sum, memory);
  };
  const float largest = largest_in_block(largest_magnitude<Float>(chunks));
  const float sum = sum_up_to(INFINITY, partial_sums[0]);
  const float first_guess = kOutlierRatio * sum / static_cast<float>(p.k);
  const float typical = (largest > first_guess ? sum_up_to(first_guess, partial_sums[1]) : sum) /
                        static_cast<float>(p.k);
  const float scale = scale_for(largest, sum, typical);
  if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;

  const float inverse = 1.0F / scale;
  const bool has_outliers = largest * inverse > kLargestLow + 0.25F;
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    if (index(i) * kChunk >= p.k) break;
    float values[kChunk];
    widen<Float>(chunks[i], values);
    uint32_t low[2];
    uint32_t high[2];
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const auto pair = [&](int j) {
        return __byte_perm(biased_code(values[j], inverse), biased_code(values[j + 1], inverse),
                           0x5140);
      };
      const uint32_t first = pair(4 * word);
      const uint32_t second = pair(4 * word + 2);
      low[word] = __byte_perm(first, second, 0x5410) ^ 0x80808080U;
      high[word] = __byte_perm(first, second, 0x7632);
    }
    if (p.marks == nullptr) {
      constexpr int kChunks = kTileK / kChunk;
      uint2* to = reinterpret_cast<uint2*>(p.low + 2 * int64_t{blockIdx.x} * p.pitch) + index(i) +
                  index(i) / kChunks * kChunks;
      to[0] = {low[0], low[1]};
      to[kChunks] = {high[0], high[1]};
      continue;
    }
    reinterpret_cast<uint2*>(p.low + int64_t{blockIdx.x} * p.pitch)[index(i)] = {low[0], low[1]};
    if (!has_outliers || (high[0] | high[1]) == 0) continue;
    uint32_t bits = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) bits |= (high[j / 4] >> (j % 4 * 8) & 0xFF) != 0 ? 1U << j : 0;
    bits <<= index(i) % 4 * kChunk;
    uint32_t* word = p.marks + index(i) / 4;
    if ((__ldcg(word) & bits) != bits) atomicOr(word, bits);
  }
}

/// Lists the marked columns in order, as far as there is room, and returns how many there are.
TB_DEVICE int list_columns(const Params& p, uint16_t* columns, int room) {
  __shared__ int of_warp[kGatherThreads / kWarpSize];
  constexpr int kWords = kMaxColumns / kWarpSize / kGatherThreads;
  uint32_t words[kWords];
  int own = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const int word = threadIdx.x * kWords + i;
    words[i] = word < p.mark_words() ? __ldcg(p.marks + word) : 0;
    own += __popc(words[i]);
  }
  int end = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane_index() >= distance) end += before;
  }
  if (lane_index() == kWarpSize - 1) of_warp[threadIdx.x / kWarpSize] = end;
  __syncthreads();
  int place = end - own;
  int count = 0;
  for (int warp = 0; warp < kGatherThreads / kWarpSize; ++warp) {
    if (warp < threadIdx.x / kWarpSize) place += of_warp[warp];
    count += of_warp[warp];
  }
  if (count == 0 || count > room) return count;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    for (uint32_t bits = words[i]; bits != 0; bits &= bits - 1)
      columns[place++] = (threadIdx.x * kWords + i) * kWarpSize + __ffs(bits) - 1;
  }
  __syncthreads();
  return count;
}

/// A warp takes a row of x or of the weight at a time. Beyond half of K, gathering does not pay,
/// and all of x's columns get their high limbs.
template <class Float>
__global__ void __launch_bounds__(kGatherThreads)
    gather_outliers(const __grid_constant__ Params p) {
  extern __shared__ uint16_t columns[];
  const int room = p.pitch / kTileK / 2 * kTileK;
  ptx::launch_dependents_and_wait();
  const int marked = list_columns(p, columns, room);
  const bool takes_all = marked > room;
  const int count = takes_all ? p.k : marked;
  const int padded = round_up(count, kTileK);
  if (blockIdx.x == 0 && threadIdx.x == 0) p.marks[p.mark_words()] = padded / kTileK;
  if (count == 0) return;

  const auto gather_row = [&](uint8_t* to, const auto& byte_at) {
#pragma unroll 4
    for (int first = 4 * lane_index(); first < padded; first += 4 * kWarpSize) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < count)
          word |= byte_at(takes_all ? first + i : columns[first + i]) << (8 * i);
      }
      *reinterpret_cast<uint32_t*>(to + first) = word;
    }
  };
  const int warps = gridDim.x * (kGatherThreads / kWarpSize);
  for (int64_t row = (blockIdx.x * kGatherThreads + threadIdx.x) / kWarpSize;
       row < p.m + (takes_all ? 0 : p.n); row += warps) {
    if (row < p.m) {
      const auto* values = reinterpret_cast<const uint16_t*>(p.x.data + row * p.x.stride);
      const float inverse = 1.0F / p.scales[row];
      gather_row(p.high + row * p.pitch, [&](int column) {
        return biased_code(ptx::widen_pair<Float>(__ldg(values + column)).x, inverse) >> 8 & 0xFF;
      });
    } else {
      const uint8_t* codes = p.w + (row - p.m) * p.w_stride;
      gather_row(p.gathered + (row - p.m) * (p.pitch / 2),
                 [&](int column) { return uint32_t{__ldg(codes + column)}; });
    }
  }
}

void launch_quantize(const Params& p, const Queue& queue) {
  const Grid grid{
      p.m, static_cast<unsigned>(round_up(ceil_div(p.k, kThreadChunks * kChunk), kWarpSize))};
  if (p.x.dtype == DType::bfloat16) return launch<quantize_tokens<BFloat16>>(grid, p, queue);
  launch<quantize_tokens<Float16>>(grid, p, queue);
}

}  // namespace

bool may_round_to_limbs(const Matmul& product, const Target& target) {
  // By a smaller weight, few tokens would lose more to the launch before than many gain.
  constexpr int64_t kLeastInvariantWeights = 24'000'000;
  if (target.batch_invariant &&
      (product.k % kTileK != 0 || product.n * product.k < kLeastInvariantWeights))
    return false;
  return product.may_round_activations && !product.x.is_quantized() &&
         product.x.dtype != DType::float32 && product.w.is<Int8>() && !product.has_block_scales() &&
         !product.has_zero_points() && product.k % kChunk == 0 && product.k <= kMaxColumns;
}

Matmul of_low_limbs(Matmul product) {
  product.x = {
      .format = kFormatId<Int8>, .dtype = DType::int8, .stride = round_up(product.k, kTileK)};
  product.weight_is_packed = false;
  return product;
}

SeparatedOutliers separate_outliers(const Matmul& product, Steps& steps) {
  Matmul codes = of_low_limbs(product);
  const int64_t pitch = codes.x.stride;
  const int64_t mark_words = pitch / kWarpSize;
  const Params p{.x = product.x,
                 .w = product.w.data,
                 .w_stride = product.w.stride,
                 .m = static_cast<int>(product.m),
                 .n = static_cast<int>(product.n),
                 .k = static_cast<int>(product.k),
                 .pitch = static_cast<int>(pitch),
                 .scales = steps.take<float>(product.m),
                 .low = steps.take<uint8_t>(product.m * pitch),
                 .high = steps.take<uint8_t>(product.m * pitch),
                 .gathered = steps.take<uint8_t>(product.n * pitch / 2),
                 .marks = steps.take<uint32_t>(mark_words + 1)};
  if (!steps.runs()) return {codes};

  const Queue& queue = steps.queue();
  constexpr int kGathersPerSm = 4;
  const int64_t gathers =
      min_of<int64_t>(kGathersPerSm * queue.target.processors,
                      ceil_div(product.m + product.n, kGatherThreads / kWarpSize));
  clear_counters({p.marks, static_cast<std::size_t>(mark_words)}, queue);
  launch_quantize(p, queue);
  visit_element<Scheme::w8a16>(product, [&]<class Float>(Float) {
    launch<gather_outliers<Float>>({gathers, kGatherThreads, p.pitch}, p, queue);
  });
  codes.x.data = p.low;
  codes.x.row_scale = {View::matrix(p.scales, DType::float32, product.m, 1), Block::row()};
  return {codes, p.high, p.gathered, reinterpret_cast<const int*>(p.marks + mark_words)};
}

Matmul interleave_limbs(const Matmul& product, Steps& steps) {
  const auto k = static_cast<int>(product.k);
  const Params p{.x = product.x,
                 .m = static_cast<int>(product.m),
                 .k = k,
                 .pitch = k,
                 .scales = steps.take<float>(product.m),
                 .low = steps.take<uint8_t>(2 * product.m * k)};
  if (steps.runs()) launch_quantize(p, steps.queue());
  Matmul limbs = product;
  limbs.x.data = p.low;
  limbs.x.stride = 2 * product.k;
  limbs.x.row_scale = {View::matrix(p.scales, DType::float32, product.m, 1), Block::row()};
  return limbs;
}

float time_with_outliers(const Matmul& product, const OutlierTimes& times) {
  // The three kernels before the product, and for each million values of x.
  constexpr float kLaunches = 5.5F;
  constexpr float kQuantizing = 0.8F;
  // A model's outliers add K tiles, and to gather those reads part of the weight once more.
  constexpr float kHighLimbs = 1.15F;
  constexpr float kGathering = 0.3F;
  return kLaunches + kQuantizing * static_cast<float>(product.m * product.k) / 1e6F +
         kHighLimbs * times.low_limbs + kGathering * times.weight;
}

}  // namespace tightbit::cuda
