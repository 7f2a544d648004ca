// The version of tightbit. CMakeLists.txt and pyproject.toml read it from these lines.
#pragma once

#define TIGHTBIT_VERSION_MAJOR 0
#define TIGHTBIT_VERSION_MINOR 1
#define TIGHTBIT_VERSION_PATCH 0
