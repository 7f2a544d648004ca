#include <gtest/gtest.h>

#include "tightbit/tightbit.h"

namespace tightbit {
namespace {

TEST(Registry, NamesLeadBackToTheirEntries) {
  int id = 0;
  for (const Format& format : formats()) {
    EXPECT_EQ(format.id, id++);
    EXPECT_EQ(&format_named(format.name), &format);
  }
  EXPECT_THROW(format_named("fp7"), ArgumentError);
}

TEST(Registry, EdgeBlocksArePartialAndOnlyTheTensorBlockSpansTheBatch) {
  const Shape values{3, 129, 256};
  EXPECT_EQ(scale_shape({128, 128}, values), (Shape{3, 2, 2}));
  EXPECT_EQ(scale_shape(Block::row(), values), (Shape{3, 129, 1}));
  EXPECT_EQ(scale_shape(Block::tensor(), values), (Shape{1, 1, 1}));
}

}  // namespace
}  // namespace tightbit
