#include "ops/config_text.h"

#include <array>
#include <charconv>

#include "base/check.h"

namespace tightbit::ops {
namespace {

struct Field {
  std::string_view label;
  int MatmulConfig::* member;
};

constexpr std::array kFields{
    Field{"tokens=", &MatmulConfig::tokens},     Field{"channels=", &MatmulConfig::channels},
    Field{"split_k=", &MatmulConfig::split_k},   Field{"stages=", &MatmulConfig::stages},
    Field{"cluster=", &MatmulConfig::cluster},   Field{"warpgroups=", &MatmulConfig::warpgroups},
    Field{"stream_k=", &MatmulConfig::stream_k},
};
static_assert(sizeof(MatmulConfig) == kFields.size() * sizeof(int), "every field needs a label");

}  // namespace

std::string to_text(const MatmulConfig& config) {
  std::string text;
  for (const auto& [label, member] : kFields) {
    if (config.*member != 0) text += join(text.empty() ? "" : " ", label, config.*member);
  }
  return text;
}

std::optional<MatmulConfig> parse_config(const std::string& text) {
  MatmulConfig config;
  for (const auto& [label, member] : kFields) {
    const std::size_t at = text.find(label);
    if (at == std::string::npos) continue;
    std::from_chars(text.data() + at + label.size(), text.data() + text.size(), config.*member);
  }
  return to_text(config) == text ? std::optional(config) : std::nullopt;
}

}  // namespace tightbit::ops
