#include "formats/registry.h"

#include <array>
#include <string>

#include "base/check.h"

namespace tightbit {
namespace {

template <class... Fs>
constexpr auto describe(FormatList<Fs...> /*list*/) {
  std::array<Format, sizeof...(Fs)> table{Fs::kFormat...};
  int id = 0;
  for (Format& format : table) format.id = id++;
  return table;
}

constexpr auto kFormats = describe(Registry{});

int64_t blocks_along(int64_t extent, int64_t block) {
  return block == Block::kWhole ? 1 : ceil_div(extent, block);
}

}  // namespace

std::span<const Format> formats() { return kFormats; }

const Format& format_named(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  std::string names;
  for (const Format& format : kFormats) names += join(names.empty() ? "" : ", ", format.name);
  reject("format_named", "the format must be one of ", names, ", got '", name, "'");
}

Shape data_shape(const Format& format, const Shape& values) {
  require(values.columns % format.block_size == 0, "data_shape", "a row of ", format.name,
          " must hold a multiple of ", format.block_size, " values, got shape ", values);
  return {values.batch, values.rows, values.columns / format.block_size * format.type_size};
}

Shape scale_shape(const Block& block, const Shape& values) {
  return {block == Block::tensor() ? 1 : values.batch, blocks_along(values.rows, block.rows),
          blocks_along(values.columns, block.columns)};
}

}  // namespace tightbit
