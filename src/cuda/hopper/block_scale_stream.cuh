// The products of block scales for a lane's two tokens and a few parts of the channels, read from
// global memory well ahead: the prefill kernel's ring leaves them no room in shared memory.
//
// Each load takes cycles from the tensor cores' reads of shared memory. So the four lanes that have
// the same tokens each read one depth block of a round, and lend it to the others.
#pragma once

#include "cuda/hopper/prefill_summer.cuh"
#include "cuda/matmul/block_scales.cuh"

namespace tightbit::cuda::prefill {

template <int Parts>
class BlockScaleStream {
 public:
  static constexpr int kRoundBlocks = 4;

  TB_DEVICE BlockScaleStream(const Params& params, int first_token, int first_channel,
                             int part_channels)
      : p_(params) {
    const Matmul& product = params.product;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      x_rows_[half] = first_block_scale(product.x.block_scale, first_token + 8 * half, product.m);
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      w_rows_[part] =
          first_block_scale(product.w.block_scale, first_channel + part * part_channels, product.n);
    }
  }

  /// These start the loads for the round that starts at block `first`.
  TB_DEVICE void read_x(int first) {
    read(p_.product.x.block_scale, p_.x_scale_blocks, x_rows_, first, x_);
  }
  TB_DEVICE void read_w(int first) {
    read(p_.product.w.block_scale, p_.w_scale_blocks, w_rows_, first, w_);
  }

  /// Those of a round's `index`th block, by part and token. The first takes up the round last read.
  TB_DEVICE void get(int index, float (&scales)[2 * Parts]) {
#pragma unroll
    for (int i = 0; i < 2 * Parts; ++i) {
      if (index == 0) products_[i] = w_[i / 2] * x_[i % 2];
      scales[i] = __shfl_sync(kAllLanes, products_[i], index, kRoundBlocks);
    }
  }

 private:
  /// An operand without block scales has ones.
  template <int Rows>
  TB_DEVICE void read(const ScaleTable& table, const SmallDivisor& blocks_to_a_scale,
                      const float* const (&rows)[Rows], int first, float (&scales)[Rows]) const {
    const uint32_t block = min(first + lane_index() % kRoundBlocks, p_.depth - 1);
    const int64_t offset = blocks_to_a_scale.divide(block) * table.strides.column;
#pragma unroll
    for (int i = 0; i < Rows; ++i) scales[i] = table.present() ? rows[i][offset] : 1.0F;
  }

  const Params& p_;
  const float* x_rows_[2];
  const float* w_rows_[Parts];
  float x_[2];
  float w_[Parts];
  float products_[2 * Parts];
};

}  // namespace tightbit::cuda::prefill
