#include "cpu/matmul/partition.h"

#include <numeric>
#include <utility>

#include "backend/cpu_tokens.h"
#include "cpu/matmul/group_table.h"

namespace tightbit::cpu {
namespace {

/// Reading this many weights takes longer than waking a thread.
constexpr int64_t kWeightsPerTask = 1 << 16;

int worthwhile_tasks(const Matmul& product, int64_t work_tiles, int threads) {
  const int64_t work = product.n * product.k * ceil_div(product.m, kTokensPerRead);
  return static_cast<int>(clamped<int64_t>(min_of(work / kWeightsPerTask, work_tiles), 1, threads));
}

}  // namespace

int columns_under_one_scale(const Operand& operand, int columns) {
  if (!operand.block_scale.varies_along_rows()) return columns;
  return static_cast<int>(std::gcd(columns, operand.block_scale.block_columns));
}

Partition::Partition(const Matmul& product, const Kernels& kernels, bool expands, int work_tokens,
                     int threads)
    : product(product),
      kernels(kernels),
      expands(expands),
      work_tokens(work_tokens),
      groups(ceil_div(product.n, kGroupChannels)),
      work_tiles(groups * ceil_div(product.m, work_tokens)),
      tasks(worthwhile_tasks(product, work_tiles, max_of(threads, 1))),
      packed_stride(kPackedOrder.panel_stride(
          product.w.row_bytes(min_of<int64_t>(product.k, kPackedColumns)))) {}

Partition::Partition(const Partition& whole, int columns, int expanded_bytes) : Partition(whole) {
  chunk_columns = columns;
  chunk_bytes = static_cast<int>(product.w.row_bytes(columns)) * kPanelChannels;
  chunks = ceil_div(product.k, columns);
  expanded_panel_bytes = expanded_bytes;
}

void Partition::prefetch_ending(const WorkTile& work) const {
  const auto prefetch_group = [&](const void* first, int64_t entry_bytes) {
    for (int64_t i = 0; i < work.group.channels * entry_bytes; i += kLineBytes)
      __builtin_prefetch(static_cast<const std::byte*>(first) + i);
  };
  const ScaleTable& scale = product.w.row_scale;
  if (scale.present() && scale.block_rows == 1 && scale.order == TableOrder::strided &&
      scale.strides.row == 1)
    prefetch_group(scale.address({0, work.group.first, 0}), scale.entries.bytes());
  const int64_t size = size_of(product.out.dtype);
  const int tokens = limb_token != nullptr ? 1 : min_of(work.tokens, Epilogue::kRowsAhead);
  for (int64_t token = work.first_token; token < work.first_token + tokens; ++token) {
    prefetch_group(static_cast<const std::byte*>(product.out.data) +
                       (token * product.out.stride + work.group.first) * size,
                   size);
  }
}

void Partition::finish(const WorkTile& work, float* acc) const {
  for (int row = kGroupChannels; limb_token != nullptr && row <= kOutlierAccumulators;
       row += kGroupChannels) {
    for (int c = 0; c < kGroupChannels; ++c) acc[c] += std::exchange(acc[row + c], 0.0F);
  }
  const int tokens = limb_token != nullptr ? 1 : work.tokens;
  const ChannelGroup& group = work.group;
  alignas(kLineBytes) PerChannel<float> factors;
  alignas(kLineBytes) PerChannel<float> bias;
  GroupTable(product.w.row_scale, group, kernels).read(0, factors.data());
  if (product.w.global_scale.present()) {
    PerChannel<float> global;
    GroupTable(product.w.global_scale, group, kernels).read(0, global.data());
    for (int c = 0; c < kGroupChannels; ++c) factors[c] *= global[c];
  }

  const Bias& from = product.bias;
  bias.fill(Bias{}.at(0));
  if (from.data != nullptr && from.stride == 1) {
    const auto* first =
        static_cast<const std::byte*>(from.data) + group.first * size_of(from.dtype);
    kernels.of(from.dtype).widen(first, group.channels, bias.data());
  } else if (from.data != nullptr) {
    for (int c = 0; c < group.channels; ++c) bias[c] = from.at(group.first + c);
  }

  PerChannel<IntegerOffset> offsets;
  if (product.has_integer_sums() && product.has_zero_points()) {
    for (int c = 0; c < group.channels; ++c) offsets[c] = product.channel_offset(group.first + c);
  }
  kernels.of(product.out.dtype)
      .finish(product, {acc, work.first_token, group.first, tokens, group.channels, factors.data(),
                        bias.data(), offsets.data()});
}

}  // namespace tightbit::cpu
