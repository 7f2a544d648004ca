// The steps between validated arguments and a kernel: quantize, widen, copy and sum, each only
// where this call needs it.
#include <utility>

#include "ops/jobs.h"
#include "ops/linear_call.h"

namespace tightbit::ops {
namespace {

class Preparation {
 public:
  Preparation(const MatmulKernel& kernel, const Backend& backend, const Queue& queue, Arena& arena,
              bool execute)
      : kernel_(kernel), backend_(backend), queue_(queue), arena_(arena), execute_(execute) {}

  View quantize(const View& x, const ActivationRounding& quantization, Operand& operand) {
    const Format& format = *quantization.format;
    const Block block = quantization.block.value_or(Block::row());
    const MutableView codes = allocate_rows(format.data_dtype, data_shape(format, x.shape));
    if (quantization.scale && !format.has_global_scale) {
      if (runs(x))
        backend_.encode(encode_job(x, {&format, block, codes, *quantization.scale}), queue_);
      return codes;
    }
    MutableQuantizedView out{
        &format, block, codes,
        allocate(scale_dtype_for(format, x.dtype), scale_shape(block, x.shape))};
    if (format.has_global_scale) {
      out.global_scale = quantization.scale ? as_mutable(*quantization.scale)
                                            : allocate(DType::float32, {1, 1, 1});
    }
    const Quantize job = quantize_job(x, out, {}, quantization.scale.has_value());
    std::byte* scratch = arena_.take(backend_.quantize_scratch_bytes(job));
    if (runs(out.scale) || (execute_ && out.global_scale)) backend_.quantize(job, scratch, queue_);
    set_tables(operand, out);
    return codes;
  }

  View widen(const View& codes, const Shape& values, DType dtype, Operand& operand) {
    Dequantize job{operand.format, codes};
    if (kernel_.folds_activation_scales || formats()[operand.format].has_fixed_block) {
      if (dtype != DType::float32) dtype = DType::bfloat16;
      job.scale = std::exchange(operand.block_scale, {});
      job.zero_point = std::exchange(operand.zero_point, {});
    }
    job.out = allocate_rows(dtype, values);
    if (runs(codes)) backend_.dequantize(job, queue_);
    operand.format = Operand::kFloats;
    operand.dtype = dtype;
    return job.out;
  }

  View dequantize(const QuantizedView& x) {
    const MutableView floats = allocate_rows(DType::float32, x.shape());
    if (runs(floats)) backend_.dequantize(dequantize_job(x, floats), queue_);
    return floats;
  }

  const int32_t* sum_rows(const View& codes) {
    auto* sums = arena_.take<int32_t>(codes.shape.rows);
    if (execute_) backend_.sum_rows(codes, sums, queue_);
    return sums;
  }

  /// Points the operand at `rows`, or at a copy if the kernel cannot read them where they are.
  void place(const View& rows, Operand& operand, int alignment) {
    const View usable = readable(rows, alignment);
    const int64_t size = size_of(rows.dtype);
    operand.data = static_cast<const uint8_t*>(usable.data);
    operand.stride = rows.shape.rows > 1 ? usable.strides.row * size
                                         : round_up(rows.shape.columns * size, alignment);
  }

  void place_weight(const View& rows, Matmul& product) {
    Operand& w = product.w;
    if (kernel_.packs_weight_to == nullptr)
      return place(rows, w, kernel_.takes_any_weight_rows ? 1 : kernel_.row_alignment);
    w.order = *kernel_.packs_weight_to;
    w.stride = w.order.panel_stride(formats()[w.format], product.k);
    auto* packed = arena_.take<uint8_t>(ceil_div(product.n, w.order.panel_rows) * w.stride);
    if (runs(rows)) backend_.pack_codes({as_mutable(rows), packed, w.order, w.format}, queue_);
    w.data = packed;
  }

  View readable(const View& rows, int alignment) {
    const bool rows_apart = rows.shape.rows <= 1 || rows.strides.row >= rows.shape.columns;
    if (rows_apart && has_aligned_rows(rows, alignment)) return rows;
    const MutableView copy = allocate_rows(rows.dtype, rows.shape);
    if (runs(rows)) backend_.copy(rows, copy, queue_);
    return copy;
  }

 private:
  [[nodiscard]] bool runs(const View& work) const { return execute_ && work.shape.count() > 0; }

  MutableView allocate(DType dtype, const Shape& shape) {
    return {arena_.take(shape.count() * size_of(dtype)), dtype, shape, row_major(shape),
            queue_.device};
  }

  MutableView allocate_rows(DType dtype, const Shape& shape) {
    const int size = size_of(dtype);
    const int64_t padded = round_up(shape.columns * size, kernel_.row_alignment) / size;
    MutableView view = allocate(dtype, {1, shape.rows, padded});
    view.shape = shape;
    return view;
  }

  const MatmulKernel& kernel_;
  const Backend& backend_;
  const Queue& queue_;
  Arena& arena_;
  bool execute_;
};

/// Whether a NaN would vanish, as neither the codes nor given scales can hold it.
bool loses_nans(const ActivationRounding& quantization) {
  const Format& format = *quantization.format;
  return quantization.scale && !format.has_global_scale &&
         (format.data_dtype == DType::int8 || code_bits(format.id) == 4);
}

/// All of them, unless the kernel takes passes that part none of the activations' blocks.
int64_t tokens_in_a_pass(const Matmul& product, const Choice& choice, const Target& target) {
  if (choice.kernel->pass_tokens == nullptr) return product.m;
  const int64_t tokens = choice.kernel->pass_tokens(product, choice.config, target);
  for (const int64_t rows : {product.x.row_scale.block_rows, product.x.block_scale.block_rows}) {
    if (rows != ScaleTable::kUndivided && tokens % rows != 0) return product.m;
  }
  return min_of(tokens, product.m);
}

/// Drops the first tokens of the product, and of its activations `x`.
void skip_tokens(int64_t tokens, Matmul& product, View& x) {
  const Position first{0, tokens, 0};
  product.x.block_scale.start_at(first);
  product.x.row_scale.start_at(first);
  product.x.global_scale.start_at(first);
  product.x.zero_point.start_at(first);
  Output& out = product.out;
  out.data = static_cast<std::byte*>(out.data) + tokens * out.stride * size_of(out.dtype);
  x.data = static_cast<const std::byte*>(x.data) + tokens * x.strides.row * size_of(x.dtype);
  product.m -= tokens;
}

/// The first `tokens` of the product, with its operands where and as the kernel wants them.
Matmul prepare_pass(const LinearCall& call, const MatmulKernel& kernel, Preparation prepare,
                    Matmul product, View x, int64_t tokens) {
  product.m = x.shape.rows = min_of(tokens, product.m);
  if (kernel.widen_activations_to && product.x.is_quantized()) {
    x = prepare.widen(x, {1, product.m, product.k}, *kernel.widen_activations_to, product.x);
  }
  prepare.place(x, product.x, kernel.row_alignment);
  if (!product.weight_is_packed) prepare.place_weight(call.w, product);

  if (product.has_integer_sums()) {
    if (product.w.zero_point.present()) product.x.sums = prepare.sum_rows(x);
    if (call.weight_sums) {
      product.w.sums = static_cast<const int32_t*>(
          prepare.readable(*call.weight_sums, kernel.row_alignment).data);
    } else if (product.has_x_zero_points() && !product.weight_is_packed) {
      product.w.sums = prepare.sum_rows(call.w);
    }
  }
  return product;
}

}  // namespace

void run_linear(const LinearCall& call, const Choice& choice, const Backend& backend,
                const Queue& queue, Arena& arena, bool execute) {
  Matmul product = call.product;
  if (product.m == 0 || product.n == 0) return;
  const MatmulKernel& kernel = *choice.kernel;
  const int64_t tokens = tokens_in_a_pass(product, choice, queue.target);
  std::byte* scratch = nullptr;
  if (kernel.scratch_bytes != nullptr) {
    Matmul largest = product;
    largest.m = tokens;
    scratch = arena.take(kernel.scratch_bytes(largest, choice.config, queue.target));
  }

  Preparation prepare(kernel, backend, queue, arena, execute);
  View x = call.x_blocks ? prepare.dequantize(*call.x_blocks) : call.x;
  bool restores_nans = false;
  if (call.quantization && (kernel.quantizes_activations == nullptr ||
                            !kernel.quantizes_activations(product, choice.config, queue.target))) {
    x = prepare.quantize(x, *call.quantization, product.x);
    product.quantization = {};
    restores_nans = loses_nans(*call.quantization) && product.k > 0;
  }
  for (const Arena before = arena;; arena = before) {
    const Matmul pass = prepare_pass(call, kernel, prepare, product, x, tokens);
    if (!execute) return;
    kernel.launch(pass, choice.config, scratch, queue);
    if (product.m <= tokens) break;
    skip_tokens(tokens, product, x);
  }
  if (restores_nans) {
    const Output& out = call.product.out;
    const Shape shape{1, call.product.m, product.n};
    backend.propagate_nans(call.x, {out.data, out.dtype, shape, {0, out.stride, 1}, queue.device},
                           queue);
  }
}

}  // namespace tightbit::ops
