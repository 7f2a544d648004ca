#include "descriptor.h"

#include <charconv>
#include <map>
#include <sstream>
#include <unordered_map>

namespace tightbit::binding {
namespace {

/// Each field is taken once, so that any left over can be refused.
class Fields {
 public:
  Fields(const char* op, const std::string& text) : op_(op), text_(text) {
    std::istringstream words(text);
    for (std::string word; words >> word;) {
      const std::size_t sign = word.find('=');
      require(sign != std::string::npos &&
              values_.emplace(word.substr(0, sign), word.substr(sign + 1)).second);
    }
  }

  void require(bool holds) const {
    if (!holds) reject("a descriptor must be known fields, each once as name=value", text_);
  }
  [[nodiscard]] bool empty() const { return values_.empty(); }
  [[nodiscard]] bool has(const char* name) const { return values_.contains(name); }

  const Format* format(const char* name) {
    const std::optional<std::string> value = take(name);
    return value ? &format_named(*value) : nullptr;
  }

  std::optional<std::int64_t> integer(const char* name) {
    const std::optional<std::string> value = take(name);
    return value ? std::optional(to_number<std::int64_t>(*value)) : std::nullopt;
  }

  float real(const char* name, float absent) {
    const std::optional<std::string> value = take(name);
    return value ? static_cast<float>(to_number<double>(*value)) : absent;
  }

  std::optional<Block> pair(const char* name) {
    const std::optional<std::string> value = take(name);
    if (!value) return std::nullopt;
    const std::size_t cross = value->find('x');
    require(cross != std::string::npos);
    const Block pair{to_number<std::int64_t>(value->substr(0, cross)),
                     to_number<std::int64_t>(value->substr(cross + 1))};
    require(pair.rows >= 0 && pair.columns >= 0);
    return pair;
  }

  /// A float type, or uint8 too for scales.
  std::optional<DType> dtype(const char* name, bool may_be_bytes) {
    const std::optional<std::string> value = take(name);
    if (!value) return std::nullopt;
    for (const DType type : {DType::float32, DType::float16, DType::bfloat16, DType::uint8}) {
      if (*value == "torch." + std::string(name_of(type)) && (may_be_bytes || type != DType::uint8))
        return type;
    }
    reject(name + std::string(" must be float32, float16 or bfloat16"), *value);
  }

 private:
  [[noreturn]] void reject(const std::string& rule, const std::string& value) const {
    throw ArgumentError("tightbit." + std::string(op_) + ": " + rule + ", got '" + value + "'");
  }

  std::optional<std::string> take(const char* name) {
    const auto field = values_.extract(name);
    return field ? std::optional(field.mapped()) : std::nullopt;
  }

  template <class Number>
  [[nodiscard]] Number to_number(const std::string& digits) const {
    Number number = 0;
    const char* end = digits.data() + digits.size();
    require(std::from_chars(digits.data(), end, number) == std::from_chars_result{end, {}});
    return number;
  }

  const char* op_;
  const std::string& text_;
  std::map<std::string, std::string> values_;
};

Descriptor parse(Fields fields) {
  const std::optional<Block> block = fields.pair("block");
  Descriptor parsed{.format = fields.format("format"),
                    .block = block.value_or(Block{}),
                    .x_format = fields.format("x_format"),
                    .activations = fields.format("activations"),
                    .x_block = fields.pair("x_block"),
                    .out_dtype = fields.dtype("out_dtype", /*may_be_bytes=*/false),
                    .round_weights = fields.integer("round_weights") == 1,
                    .round_activations = fields.integer("round_activations") == 1,
                    .swizzled_scales = fields.integer("swizzled_scales") == 1,
                    .choice = fields.integer("choice")};
  if (const std::optional<std::int64_t> id = fields.integer("layout_id")) {
    const Block shape = fields.pair("shape").value_or(Block{});
    parsed.packed = {
        .id = static_cast<int>(*id),
        .format = parsed.format,
        .rows = shape.rows,
        .columns = shape.columns,
        .block = parsed.block,
        .has_zero_point = fields.integer("has_zero_point") == 1,
        .global_scales = fields.integer("global_scales").value_or(0),
        .scale_dtype = fields.dtype("scale_dtype", /*may_be_bytes=*/true).value_or(DType::float32),
        .batch = fields.integer("batch").value_or(1)};
  }
  fields.require(parsed.format != nullptr && block.has_value() && fields.empty());
  return parsed;
}

Descriptor parse_weight(const char* op, const std::string& text) { return parse({op, text}); }

Activation take_activation(Fields& fields) {
  const Activation usual;
  return {.function = static_cast<Activation::Function>(fields.integer("function").value_or(0)),
          .gate = static_cast<Activation::Gate>(fields.integer("gate").value_or(0)),
          .alpha = fields.real("alpha", usual.alpha),
          .limit = fields.real("limit", usual.limit),
          .limits_result = fields.integer("limits_result") == 1,
          .up_offset = fields.real("up_offset", usual.up_offset)};
}

BlockDescriptor parse_block(const char* op, const std::string& text) {
  Fields fields(op, text);
  const BlockDescriptor parsed{take_activation(fields), fields.integer("weights_input") == 1};
  fields.require(fields.empty());
  return parsed;
}

StepsDescriptor parse_steps(const char* op, const std::string& text) {
  std::istringstream parts(text);
  std::string part;
  std::getline(parts, part, ';');
  Fields fields(op, part);
  StepsDescriptor parsed{.epsilon = fields.real("epsilon", 0.0F),
                         .weight_offset = fields.real("weight_offset", 0.0F),
                         .residual_scale = fields.real("residual_scale", 1.0F),
                         .activates_input = fields.integer("activates_input") == 1,
                         .rotary_size = fields.integer("rotary_size"),
                         .query_copies = fields.integer("query_copies").value_or(1),
                         .attention_scale = fields.real("attention_scale", 1.0F)};
  if (fields.has("function")) parsed.activation = take_activation(fields);
  fields.require(fields.empty());
  while (std::getline(parts, part, ';')) {
    Fields of_weight(op, part);
    const bool has_bias = of_weight.integer("has_bias") == 1;
    const bool has_scale = of_weight.integer("has_scale") == 1;
    parsed.projections.push_back({parse(of_weight), has_bias, has_scale});
  }
  return parsed;
}

std::vector<StepsDescriptor> parse_lines(const char* op, const std::string& text) {
  std::istringstream lines(text);
  std::vector<StepsDescriptor> parsed;
  for (std::string line; std::getline(lines, line);) parsed.push_back(parse_steps(op, line));
  return parsed;
}

template <auto Parse>
const auto& parse_once(const char* op, const std::string& text) {
  constexpr std::size_t kMostCached = 4096;
  thread_local std::unordered_map<std::string, decltype(Parse(op, text))> cache;
  if (const auto found = cache.find(text); found != cache.end()) return found->second;
  if (cache.size() >= kMostCached) cache.clear();
  return cache.emplace(text, Parse(op, text)).first->second;
}

}  // namespace

Descriptor parse_descriptor(const char* op, const std::string& text) {
  return parse_once<parse_weight>(op, text);
}

BlockDescriptor parse_block_descriptor(const char* op, const std::string& text) {
  return parse_once<parse_block>(op, text);
}

StepsDescriptor parse_steps_descriptor(const char* op, const std::string& text) {
  return parse_once<parse_steps>(op, text);
}

const std::vector<StepsDescriptor>& parse_steps_descriptors(const char* op,
                                                            const std::string& text) {
  return parse_once<parse_lines>(op, text);
}

std::string describe(const PackedLayout& layout) {
  using std::to_string;
  return "format=" + std::string(layout.format->name) +                                      //
         " block=" + to_string(layout.block.rows) + 'x' + to_string(layout.block.columns) +  //
         " layout_id=" + to_string(layout.id) +                                              //
         " shape=" + to_string(layout.rows) + 'x' + to_string(layout.columns) +              //
         " has_zero_point=" + (layout.has_zero_point ? '1' : '0') +                          //
         " global_scales=" + to_string(layout.global_scales) +                               //
         " scale_dtype=torch." + std::string(name_of(layout.scale_dtype)) +
         (layout.batch == 1 ? "" : " batch=" + to_string(layout.batch));
}

}  // namespace tightbit::binding
