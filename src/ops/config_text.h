// A configuration in words, as in "tokens=8 channels=64". Fields at zero are left out.
#pragma once

#include <optional>
#include <string>

#include "backend/backend.h"

namespace tightbit::ops {

std::string to_text(const MatmulConfig& config);

/// Empty unless `to_text` could have written it.
std::optional<MatmulConfig> parse_config(const std::string& text);

}  // namespace tightbit::ops
