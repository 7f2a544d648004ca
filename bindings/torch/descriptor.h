// All that an op needs to know beside its tensors, as text with named fields:
//
//   format=int4 block=1x128 activations=int8 out_dtype=torch.float32
//
// torch passes one string on faster than a list of integers, and stores it in an exported graph as
// it is. Python builds each once (python/tightbit/_native/descriptor.py), and each thread here
// parses it once.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tightbit/tightbit.h"

namespace tightbit::binding {

/// A block is written ROWSxCOLUMNS, with 0 for a whole axis. A flag is 0 or 1.
struct Descriptor {
  /// Of the weight, or of the only quantized operand. Every descriptor has these.
  const Format* format = nullptr;
  Block block;
  /// For a packed weight: `layout_id`, `shape`, `has_zero_point`, `global_scales`, `scale_dtype`,
  /// and for a stack `batch`.
  std::optional<PackedLayout> packed;

  /// Set if x is codes.
  const Format* x_format = nullptr;
  /// Set if a float x is to be quantized.
  const Format* activations = nullptr;
  /// For either. `activations` may leave it to the library.
  std::optional<Block> x_block;
  /// By default that of a float x, or else bfloat16.
  std::optional<DType> out_dtype;
  bool round_weights = false;
  bool round_activations = false;
  // See detail::LinearExtras.
  bool swizzled_scales = false;
  std::optional<int> choice;
};

/// What `moe` does beside its products. The fields have the names of the members, and enumerators
/// go by their numbers.
struct BlockDescriptor {
  Activation activation;
  bool weights_input = false;
};

/// What the ops of a decoder layer do. Each weight's Descriptor follows a semicolon, with the flags
/// `has_bias` and `has_scale`. There is an activation if there is its `function`.
struct StepsDescriptor {
  struct Weight {
    Descriptor w;
    bool has_bias = false;
    bool has_scale = false;
  };

  /// Of every norm in the call.
  float epsilon = 0.0F;
  float weight_offset = 0.0F;
  std::optional<Activation> activation;
  float residual_scale = 1.0F;
  /// Whether the activation is that of the input.
  bool activates_input = false;
  std::optional<std::int64_t> rotary_size;
  std::int64_t query_copies = 1;
  float attention_scale = 1.0F;
  std::vector<Weight> projections;
};

/// These throw ArgumentError in the name of `op`.
BlockDescriptor parse_block_descriptor(const char* op, const std::string& text);
Descriptor parse_descriptor(const char* op, const std::string& text);
StepsDescriptor parse_steps_descriptor(const char* op, const std::string& text);
/// One on each line. The result lasts until this thread's next call.
const std::vector<StepsDescriptor>& parse_steps_descriptors(const char* op,
                                                            const std::string& text);

std::string describe(const PackedLayout& layout);

}  // namespace tightbit::binding
