#include "ops/choice_cache.h"

#include <map>

#include "ops/tuning.h"

namespace tightbit::ops {
namespace {

constexpr int kAbsent = -1;

struct OperandKey {
  int64_t rows = 0;
  int64_t columns = 0;
  int format = Operand::kFloats;
  int layout_id = kAbsent;
  int64_t block_rows = kAbsent;
  int64_t block_columns = kAbsent;
  int64_t global_scales = 0;
  /// Of the floats, or else of the scales.
  DType dtype = DType::float32;
  bool has_zero_point = false;

  auto operator<=>(const OperandKey&) const = default;
};

/// All of a call but its addresses and strides, on which no choice depends. An argument that is
/// added to `linear` belongs here too.
struct Key {
  OperandKey x;
  OperandKey w;
  /// Its shape and dtype are those of the static scale, if there is one.
  OperandKey quantization;
  std::optional<DType> bias;
  DType out = DType::float32;
  bool round_weights = false;
  bool round_activations = false;
  bool has_weight_sums = false;
  bool swizzled_scales = false;
  Device::Kind kind = Device::Kind::cpu;
  int index = 0;
  int architecture = 0;
  int processors = 0;
  bool batch_invariant = false;

  auto operator<=>(const Key&) const = default;
};

OperandKey key_of(const View& floats) {
  return {.rows = floats.shape.rows, .columns = floats.shape.columns, .dtype = floats.dtype};
}

OperandKey key_of(const QuantizedView& q) {
  return {.rows = q.data.shape.rows,
          .columns = q.data.shape.columns,
          .format = q.format->id,
          .block_rows = q.block.rows,
          .block_columns = q.block.columns,
          .global_scales = q.global_scale ? q.global_scale->shape.rows : 0,
          .dtype = q.scale.dtype,
          .has_zero_point = q.zero_point.has_value()};
}

OperandKey key_of(const PackedView& packed) {
  const PackedLayout& layout = packed.layout;
  return {.rows = layout.rows,
          .columns = layout.columns,
          .format = layout.format->id,
          .layout_id = layout.id,
          .block_rows = layout.block.rows,
          .block_columns = layout.block.columns,
          .global_scales = layout.global_scales,
          .dtype = layout.scale_dtype,
          .has_zero_point = layout.has_zero_point};
}

OperandKey key_of(const ActivationRounding& quantization) {
  OperandKey key = quantization.scale ? key_of(*quantization.scale) : OperandKey{};
  key.format = quantization.format->id;
  if (quantization.block) {
    key.block_rows = quantization.block->rows;
    key.block_columns = quantization.block->columns;
  }
  return key;
}

Key key_of(const LinearArguments& arguments, const detail::LinearExtras& extras,
           const Queue& queue) {
  const auto describe = [](const auto& operand) { return key_of(operand); };
  return {.x = std::visit(describe, arguments.x),
          .w = std::visit(describe, arguments.w),
          .quantization = arguments.activations ? key_of(*arguments.activations) : OperandKey{},
          .bias = arguments.bias ? std::optional(arguments.bias->dtype) : std::nullopt,
          .out = arguments.out.dtype,
          .round_weights = arguments.round_weights,
          .round_activations = arguments.round_activations,
          .has_weight_sums = extras.weight_sums.has_value(),
          .swizzled_scales = extras.swizzled_scales,
          .kind = queue.device.kind,
          .index = queue.device.index,
          .architecture = queue.target.architecture,
          .processors = queue.target.processors,
          .batch_invariant = queue.target.batch_invariant};
}

}  // namespace

std::optional<Choice>& cached_choice(const LinearArguments& arguments,
                                     const detail::LinearExtras& extras, const Queue& queue) {
  constexpr std::size_t kMostChoices = 4096;
  struct Cache {
    uint64_t edition = 0;
    std::map<Key, std::optional<Choice>> choices;
  };
  thread_local Cache cache;
  const uint64_t edition = tuning_edition();
  if (cache.edition != edition || cache.choices.size() >= kMostChoices) cache = {edition};
  return cache.choices[key_of(arguments, extras, queue)];
}

}  // namespace tightbit::ops
