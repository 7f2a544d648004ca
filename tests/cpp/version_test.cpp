#include <gtest/gtest.h>

#include "base/check.h"
#include "tightbit/tightbit.h"

namespace tightbit {
namespace {

TEST(Version, IsThatOfTheCMakePackage) {
  EXPECT_EQ(join(TIGHTBIT_VERSION_MAJOR, '.', TIGHTBIT_VERSION_MINOR, '.', TIGHTBIT_VERSION_PATCH),
            TIGHTBIT_PACKAGE_VERSION);
}

}  // namespace
}  // namespace tightbit
