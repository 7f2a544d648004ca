// Blocks are short, so 16-byte vectors suit them on every instruction set.
#include "cpu/pack/gguf_panels.h"

#include <algorithm>
#include <array>

#include "cpu/simd/pack.h"

namespace tightbit::cpu {
namespace {

using gguf::kShortRunBytes;
using gguf::PanelRuns;
static_assert(gguf::kPanelRows == kPanelChannels && gguf::kPanelRunBytes == kRunBytes);

struct Quads : Register<16> {
  TB_INLINE static Ints zip_low(Ints a, Ints b) { return Ints{a[0], b[0], a[1], b[1]}; }
  TB_INLINE static Ints zip_high(Ints a, Ints b) { return Ints{a[2], b[2], a[3], b[3]}; }
};

template <class... Fs>
constexpr int largest_block(FormatList<Fs...> /*formats*/) {
  static_assert(((Fs::kBytes >= Quads::kBytes) && ...));
  return std::max({Fs::kBytes...});
}

/// One block of each of a panel's rows.
using Blocks = std::array<uint8_t, kPanelChannels * largest_block(GgufFormats{})>;

PanelRuns runs_of(int format) {
  return visit_gguf(format, []<class F>(F) { return gguf::panel_runs<F>(); });
}

/// In each lane, exchanges the lowest bit of each bit's index with another.
template <int Other>
TB_INLINE Quads::Uints exchange(Quads::Uints lanes) {
  constexpr int kDistance = (1 << Other) - 1;
  constexpr uint32_t kRising = 0xAAAAAAAAU & (~0U / ((1U << (1 << Other)) + 1));
  const auto differences = (lanes ^ lanes >> kDistance) & kRising;
  return lanes ^ differences ^ differences << kDistance;
}

/// Moving bit i to byte i % 4 rotates the five bits of its index, which takes four exchanges.
template <int... Others>
void move_bits(uint8_t* line) {
  for (int byte = 0; byte < kLineBytes; byte += Quads::kBytes) {
    auto lanes = load<Quads::Uints>(line + byte);
    ((lanes = exchange<Others>(lanes)), ...);
    store(line + byte, lanes);
  }
}

/// Calls `body(row, byte)` for each square of four rows by four runs. The last ones may overlap.
template <class Body>
TB_INLINE void for_each_square(const PanelRuns& runs, const Body& body) {
  for (int run = 0; run < runs.runs(); run += Quads::kLanes) {
    const int byte = runs.first_run() + min_of(run, runs.runs() - Quads::kLanes) * kRunBytes;
    TB_UNROLL
    for (int row = 0; row < kPanelChannels; row += Quads::kLanes) body(row, byte);
  }
}

TB_INLINE void move_square(const uint8_t* from, int64_t from_stride, uint8_t* to,
                           int64_t to_stride) {
  move_transposed<Quads>({from, from_stride, Quads::kLanes, Quads::kBytes},
                         {to, to_stride, Quads::kLanes, Quads::kBytes});
}

TB_INLINE void move_short_runs(const uint8_t* from, int64_t from_stride, uint8_t* to,
                               int64_t to_stride) {
  TB_UNROLL
  for (int row = 0; row < kPanelChannels; ++row)
    std::memcpy(to + row * to_stride, from + row * from_stride, kShortRunBytes);
}

void pack_blocks(PanelRuns runs, const uint8_t* rows, int64_t stride, uint8_t* packed) {
  for_each_square(runs, [&](int row, int byte) {
    move_square(rows + row * stride + byte, stride,
                packed + byte * kPanelChannels + row * kRunBytes, kLineBytes);
  });
  if (const int byte = runs.short_run; byte != PanelRuns::kAbsent)
    move_short_runs(rows + byte, stride, packed + byte * kPanelChannels, kShortRunBytes);
  if (const int byte = runs.spread_run; byte != PanelRuns::kAbsent)
    move_bits<3, 1, 4, 2>(packed + byte * kPanelChannels);
}

void unpack_blocks(PanelRuns runs, const uint8_t* packed, uint8_t* rows, int64_t stride) {
  Blocks copy;
  if (const int byte = runs.spread_run; byte != PanelRuns::kAbsent) {
    std::copy_n(packed, kPanelChannels * runs.block_bytes, copy.data());
    move_bits<2, 4, 1, 3>(copy.data() + byte * kPanelChannels);
    packed = copy.data();
  }
  for_each_square(runs, [&](int row, int byte) {
    move_square(packed + byte * kPanelChannels + row * kRunBytes, kLineBytes,
                rows + row * stride + byte, stride);
  });
  if (const int byte = runs.short_run; byte != PanelRuns::kAbsent)
    move_short_runs(packed + byte * kPanelChannels, kShortRunBytes, rows + byte, stride);
}

/// Any other rows go through a dense copy of each block.
template <class Byte>
bool is_plain(const GgufRows<Byte>& rows) {
  return rows.count == kPanelChannels && rows.byte_stride == 1;
}

/// Calls `body(byte of the rows, its index in the dense copy)` for the block that starts at
/// `first`.
template <class Byte, class Body>
void for_each_byte(const GgufRows<Byte>& rows, int64_t first, int bytes, const Body& body) {
  for (int row = 0; row < rows.count; ++row) {
    Byte* block = rows.data + row * rows.row_stride + first * rows.byte_stride;
    for (int i = 0; i < bytes; ++i) body(block[i * rows.byte_stride], row * bytes + i);
  }
}

}  // namespace

void pack_gguf_panel(int format, const GgufRows<const uint8_t>& rows, uint8_t* panel) {
  const PanelRuns runs = runs_of(format);
  const int bytes = runs.block_bytes;
  Blocks dense;
  if (!is_plain(rows)) dense.fill(0);
  for (int64_t first = 0; first < rows.bytes; first += bytes, panel += kPanelChannels * bytes) {
    if (is_plain(rows)) {
      pack_blocks(runs, rows.data + first, rows.row_stride, panel);
    } else {
      for_each_byte(rows, first, bytes, [&](uint8_t byte, int index) { dense[index] = byte; });
      pack_blocks(runs, dense.data(), bytes, panel);
    }
  }
}

void unpack_gguf_panel(int format, const uint8_t* panel, const GgufRows<uint8_t>& rows) {
  const PanelRuns runs = runs_of(format);
  const int bytes = runs.block_bytes;
  for (int64_t first = 0; first < rows.bytes; first += bytes, panel += kPanelChannels * bytes) {
    if (is_plain(rows)) {
      unpack_blocks(runs, panel, rows.data + first, rows.row_stride);
    } else {
      Blocks dense;
      unpack_blocks(runs, panel, dense.data(), bytes);
      for_each_byte(rows, first, bytes, [&](uint8_t& byte, int index) { byte = dense[index]; });
    }
  }
}

}  // namespace tightbit::cpu
