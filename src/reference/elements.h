// One element of each op, for any format and any strides. The scalar CPU kernels are loops over
// these, and the GPU's generic kernels call them too.
#pragma once

#include "backend/conversion.h"
#include "backend/matmul.h"

namespace tightbit::reference {

TB_HD float float_at(const View& x, const Position& at) {
  return load_float(x.data, x.dtype, offset_of(x.strides, at));
}

/// The code value in `column`. `byte_at(i)` is byte i of the row.
TB_CALLS_EITHER_SIDE
template <class F, class ByteAt>
TB_HD float decode_column(int64_t column, const ByteAt& byte_at) {
  if constexpr (F::kCodeBits == 8) return F::decode(byte_at(column));
  return F::decode((byte_at(column / 2) >> (column % 2 * 4)) & 0xF);
}

/// `at` is a position among the bytes.
template <class F>
TB_HD void encode_byte(const Encode& job, const Position& at) {
  constexpr int kCodes = 8 / F::kCodeBits;
  uint32_t byte = 0;
  for (int i = 0; i < kCodes; ++i) {
    const Position value{at.batch, at.row, at.column * kCodes + i};
    const Scaling scaling = job.scaling(value);
    byte |= F::encode(float_at(job.x, value) / scaling.scale, scaling.zero_point)
            << (i * F::kCodeBits);
  }
  *element<uint8_t>(job.codes, at) = static_cast<uint8_t>(byte);
}

template <class F, class Out>
TB_HD void dequantize_element(const Dequantize& job, const Position& at) {
  const float code = decode_column<F>(at.column, [&](int64_t byte) {
    return *element<uint8_t>(job.codes, {at.batch, at.row, byte});
  });
  *element<typename Out::Storage>(job.out, at) =
      Out::narrow(scaled_value(code, job.scaling(at), job.global_scale.at(at, 1.0F), Out::kMax));
}

/// What `dequantize` makes of a value of a GGUF block. One that is finite stays so.
TB_HD float scaled_block_value(float value, float global_scale, float limit) {
  return scaled_value(value, {1.0F, 0}, global_scale, limit);
}

/// The bare code value, or the float, that an operand stores at [row, column].
TB_HD float stored_value(const Operand& operand, int64_t row, int64_t column) {
  if (!operand.is_quantized()) {
    return load_float(operand.data + row * operand.stride, operand.dtype, column);
  }
  return visit_format(operand.format, [&]<class F>(F) {
    return decode_column<F>(column, [&](int64_t byte) {
      return operand.order.read(operand.data, row, byte, operand.stride);
    });
  });
}

/// The value at [row, column] of a weight in one of GGUF's formats.
TB_HD float block_value(const Matmul& product, int64_t row, int64_t column) {
  const Operand& w = product.w;
  const uint8_t* panel = w.data + row / w.order.panel_rows * w.stride;
  return visit_gguf(w.format, [&]<class F>(F) {
    return w.order.visit_row<F>(row, product.k, [&](const auto& fields) {
      return gguf::value_at<F>(panel, column, fields);
    });
  });
}

/// What [row, column] contributes to a product's sums, unless it is in one of GGUF's formats.
TB_HD float summand(const Matmul& product, const Operand& operand, int64_t row, int64_t column) {
  const float stored = stored_value(operand, row, column);
  if (product.has_integer_sums()) return stored;
  const Position at{0, row, column};
  return (stored - static_cast<float>(operand.zero_point.at(at, 0))) *
         operand.block_scale.at(at, 1.0F);
}

/// Writes one output from its sum: a double that holds an exact integer, or a float.
template <class Sum>
TB_HD void finish_element(const Matmul& product, int64_t token, int64_t channel, Sum sum) {
  auto value = static_cast<float>(sum);
  if (product.has_integer_sums()) {
    value = product.corrected(static_cast<int64_t>(sum), product.token_offset(token),
                              product.channel_offset(channel));
  }
  store_float(product.out.data, product.out.dtype, token * product.out.stride + channel,
              apply_epilogue(value, product.x.factor(token), product.w.factor(channel),
                             product.bias.at(channel)));
}

}  // namespace tightbit::reference
