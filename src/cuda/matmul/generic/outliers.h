// 16-bit activations by an INT8 weight on the INT8 tensor cores, with no outlier lost.
//
// One scale for a token would let its largest value erase the others. So the scale follows the
// typical value instead, and a code has up to 16 bits:
//
//   value = (256 * high + low) * scale        the limbs are INT8
//
// Few high limbs are not zero, and those cluster in a few columns. Their columns of x and of the
// weight are gathered into extra K tiles, as in LLM.int8(). The main kernel multiplies those
// first, and shifts its accumulators. The sum is an exact integer, so a token's output does not
// depend on which columns the others have brought in.
//
//   clear --> quantize_tokens --> gather_outliers --> the product
#pragma once

#include "cuda/matmul/common/steps.h"

namespace tightbit::cuda {

/// Whether the product's x may be rounded so, whatever the number of tokens.
bool may_round_to_limbs(const Matmul& product, const Target& target);

/// The product of the low limbs, but for its addresses.
Matmul of_low_limbs(Matmul product);

struct SeparatedOutliers {
  /// Of the low limbs.
  Matmul product;
  /// The high limbs, with the stride of the low ones, and the weight's columns, with half of it.
  const uint8_t* high;
  const uint8_t* gathered;
  /// On the device: how many K tiles those take. If that is all of K, the weight is the usual one.
  const int* k_tiles;
};

SeparatedOutliers separate_outliers(const Matmul& product, Steps& steps);

/// The product of an x that has for each K tile 128 low limbs, and then 128 high ones.
Matmul interleave_limbs(const Matmul& product, Steps& steps);

/// In microseconds: what rounding costs, given the time of the low limbs' product and that of
/// reading the weight once.
struct OutlierTimes {
  float low_limbs;
  float weight;
};
float time_with_outliers(const Matmul& product, const OutlierTimes& times);

}  // namespace tightbit::cuda
