// `rms_norm`, `rotary_embedding` and `merge_attention`.
#include "tightbit/decoder.h"

#include <limits>

#include "backend/fused.h"
#include "ops/decoder_checks.h"
#include "ops/dispatch.h"
#include "ops/grouped.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

using ops::Validator;

constexpr const char* kRmsNorm = "rms_norm";
constexpr const char* kRotary = "rotary_embedding";

void check_heads(const Validator& check, const char* name, const Heads& heads, DType dtype,
                 const Shape& shape, int64_t most) {
  check.require(heads.count > 0 && heads.count <= most && (heads.count == 1 || heads.stride != 0),
                name, " must have heads of their own, got ", heads.count, " with stride ",
                heads.stride);
  check_output(check, name, heads.first, dtype, shape);
}

Rotate checked(const RotaryArguments& arguments) {
  const View& qkv = arguments.qkv;
  const Validator check(kRotary, qkv.device);
  const int64_t size = arguments.keys.first.shape.columns;
  check.floats("qkv", qkv);
  check_rows(check, "qkv", qkv, qkv.dtype, qkv.shape);
  check.require(size > 0 && size <= std::numeric_limits<int>::max(),
                "a head must have columns, and fewer than 2^31, got ", size);
  const Shape of_tokens{qkv.shape.batch, qkv.shape.rows, size};
  Shape of_cache = of_tokens;
  Indexes first_row;
  if (const std::optional<View>& row = arguments.first_row) {
    check.require(row->shape.count() == 1, "first_row must have one element, got shape ",
                  row->shape);
    first_row = ops::check_indexes(check, "first_row", *row);
    of_cache.rows = arguments.keys.first.shape.rows;
  }
  check_heads(check, "keys", arguments.keys, qkv.dtype, of_cache, qkv.shape.columns);
  check_heads(check, "values", arguments.values, qkv.dtype, of_cache, qkv.shape.columns);
  check_heads(check, "queries", arguments.queries, qkv.dtype, of_tokens, qkv.shape.columns);
  const int64_t heads = arguments.queries.count + arguments.keys.count + arguments.values.count;
  check.require(qkv.shape.columns % size == 0 && qkv.shape.columns / size == heads,
                "qkv must have ", heads, " heads of ", size, " columns, got shape ", qkv.shape);

  check.require(
      arguments.query_copies == 1 ||
          (arguments.query_copies > 1 &&
           arguments.query_copies <= std::numeric_limits<int>::max() && arguments.copy_stride != 0),
      "the queries must have copies of their own, got ", arguments.query_copies, " with stride ",
      arguments.copy_stride);

  const int64_t rotary = arguments.rotary_size;
  const Shape& table = arguments.cos.shape;
  check.require(rotary >= 0 && rotary % 2 == 0 && rotary <= size,
                "rotary_size must be even, and at most a head's ", size, ", got ", rotary);
  check.require((table.batch == 1 || table.batch == qkv.shape.batch) &&
                    table.rows == qkv.shape.rows &&
                    (table.columns == rotary || table.columns == rotary / 2),
                "cos must have a row of ", rotary, " or ", rotary / 2,
                " columns for each token of qkv ", qkv.shape, ", got shape ", table);
  const auto repeated = [&](const char* name, View view) {
    check_rows(check, name, view, qkv.dtype, table);
    if (table.batch == 1) view.strides.batch = 0;
    return view;
  };
  check.require(
      !(arguments.query_norm || arguments.key_norm) || size <= RotaryArguments::kMaxNormalizedHead,
      "a head with a norm may have up to ", RotaryArguments::kMaxNormalizedHead, " columns, got ",
      size);
  return {
      .qkv = qkv,
      .cos = repeated("cos", arguments.cos),
      .sin = repeated("sin", arguments.sin),
      .head_size = static_cast<int>(size),
      .pairs = static_cast<int>(rotary / 2),
      .table_step = static_cast<int>(table.columns - rotary / 2),
      .query_norm = check_norm(check, "query_norm_weight", arguments.query_norm, qkv.dtype, size),
      .key_norm = check_norm(check, "key_norm_weight", arguments.key_norm, qkv.dtype, size),
      .queries = arguments.queries,
      .query_copies = static_cast<int>(arguments.query_copies),
      .copy_stride = arguments.copy_stride,
      .keys = arguments.keys,
      .values = arguments.values,
      .first_row = first_row};
}

}  // namespace

void rms_norm(const View& x, const Norm& norm, const MutableView& out, const Context& context) {
  const detail::IeeeScope ieee;
  const Validator check(kRmsNorm, x.device);
  check_matrix(check, x);
  check_output(check, "out", out, x.dtype, x.shape);
  const Normalize job{
      .x = x, .norm = check_norm(check, "weight", norm, x.dtype, x.shape.columns), .out = out};
  const Queue queue = ops::queue_for(kRmsNorm, x.device, context);
  if (x.shape.count() > 0)
    ops::backend_for(kRmsNorm, x.device.kind).fused_ops().normalize(job, queue);
}

void rotary_embedding(const RotaryArguments& arguments, const Context& context) {
  const detail::IeeeScope ieee;
  const Rotate job = checked(arguments);
  const Queue queue = ops::queue_for(kRotary, job.qkv.device, context);
  if (job.qkv.shape.count() > 0)
    ops::backend_for(kRotary, queue.device.kind).fused_ops().rotate(job, queue);
}

void detail::merge_attention(const MergeArguments& arguments, const Context& context) {
  constexpr const char* kOp = "merge_attention";
  const IeeeScope ieee;
  const auto& [parts, log_sums, sinks, out] = arguments;
  const Validator check(kOp, parts.device);
  check.floats("parts", parts);
  check.require(parts.shape.batch > 0, "there must be at least one part");
  check.view("", "log_sums", log_sums, DType::float32, {1, parts.shape.batch, parts.shape.rows});
  if (sinks.data != nullptr) {
    check.floats("sinks", sinks);
    check.require(sinks.shape.count() == sinks.shape.columns && sinks.shape.columns > 0,
                  "sinks must be a vector, got shape ", sinks.shape);
  }
  check_output(check, "out", out, parts.dtype, {1, parts.shape.rows, parts.shape.columns});
  const Queue queue = ops::queue_for(kOp, parts.device, context);
  if (out.shape.count() > 0)
    ops::backend_for(kOp, queue.device.kind).fused_ops().merge({arguments}, queue);
}

}  // namespace tightbit
