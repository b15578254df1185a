// The product with a float32 or bfloat16 matrix. Weights are widened as they are read.
#pragma once

#include <type_traits>

#include "panels.h"
#include "vectors.h"

namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // a tile's sums fill the registers
constexpr int kStreams = 4;  // one run of addresses cannot fill a core's share of the memory bus
constexpr int64_t kFetchers = 6;  // a panel's last tiles prefetch, which costs each an eighth
// On AMD's cores with AVX-512, a lone row is quicker if it prefetches straight ahead instead.
#if defined(__AVX512F__) && defined(__SSE4A__)
constexpr int kBytesAhead = 4096;
#else
constexpr int kBytesAhead = 0;
#endif
constexpr size_t kMostKept = 1 << 22;  // floats of scratch

// Load columns j and j + 16 of a panel. In bfloat16 they share a word, low half first.
void LoadPair(const uint16_t* line, int j, Floats& low, Floats& high) {
  Words both = Load<Words>(line + 2 * j);
  low = (Floats)(both << 16), high = (Floats)(both & 0xFFFF0000u);
}
void LoadPair(const float* line, int j, Floats& low, Floats& high) {
  low = Load<Floats>(line + j), high = Load<Floats>(line + j + kPanel / 2);
}

// Two neighbouring inputs, or their weights, in bfloat16. They travel in the bits of a float.
struct Couple {
  float bits;
};
void LoadPair(const Couple* line, int j, Floats& low, Floats& high) {
  LoadPair((const float*)line, j, low, high);
}

template <typename Weight>
INLINE Floats Added(Floats sum, const float* x, Floats weights) {
  if constexpr (!std::is_same_v<Weight, Couple>) return Fma(weights, *x, sum);
  Words weight_pairs = (Words)weights, input_pairs = Words{} + Load<uint32_t>(x);
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)weight_pairs, (__m512bh)input_pairs);
#else
  sum = Fma((Floats)(weight_pairs & 0xFFFF0000u), (Floats)(input_pairs & 0xFFFF0000u), sum);
  return Fma((Floats)(weight_pairs << 16), (Floats)(input_pairs << 16), sum);
#endif
}

// Multiply up to kRows rows by one panel, and prefetch `num_ahead` lines of the next panel.
// x: [depth, rows]. Every output is one running sum over the depth, whatever the other rows.
template <int kRows, bool kFetches, typename Weight>
void MultiplyTile(int rows, const float* x, const Weight* panel, int64_t depth, float* out,
                  int64_t width, int64_t columns, const Weight* ahead, int64_t num_ahead) {
  if constexpr (kRows > 1)
    if (rows < kRows)
      return MultiplyTile<kRows - 1, kFetches>(rows, x, panel, depth, out, width, columns, ahead,
                                               num_ahead);
  constexpr int kAllPairs = kPanel / 2 / kLanes;
  constexpr int kPairs = kRows * kAllPairs <= kTileRows ? kAllPairs : 1;
  const uint64_t stride = num_ahead / kStreams, pace = (num_ahead << 16) / depth;
  float tile[kRows][kPanel];
  for (int first = 0; first < kAllPairs; first += kPairs) {
    Floats sums[kRows][kPairs][2] = {};
    for (uint64_t k = 0; k < depth; ++k) {
      const Weight* line = panel + k * kPanel;
      const char* later =
          (const char*)(ahead + (k % kStreams * stride + (k / kStreams * pace >> 16)) * kPanel);
      if constexpr (kRows == 1 && kBytesAhead > 0) later = (const char*)line + kBytesAhead;
      if constexpr (kFetches) UNROLL
      for (size_t at = 0; at < sizeof(Weight) * kPanel; at += 64) __builtin_prefetch(later + at);
      UNROLL
      for (int p = 0; p < kPairs; ++p) {
        Floats low, high;
        LoadPair(line, (first + p) * kLanes, low, high);
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][p][0] = Added<Weight>(sums[r][p][0], x + k * kRows + r, low);
          sums[r][p][1] = Added<Weight>(sums[r][p][1], x + k * kRows + r, high);
        }
      }
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      Floats sum = sums[r][i / 2][i % 2];
      std::memcpy(tile[r] + i % 2 * kPanel / 2 + (first + i / 2) * kLanes, &sum, sizeof sum);
    }
  }
  for (int r = 0; r < kRows; ++r) std::copy_n(tile[r], columns, out + r * width);
}

// Calls use(first row, count, tiles left) for even tiles of the rows from `row` to `end`.
template <typename Use>
INLINE void ForEachTile(int64_t row, int64_t end, Use use) {
  for (int64_t left = (end - row + kTileRows - 1) / kTileRows; left; --left) {
    const int count = (end - row) / left;
    use(row, count, left), row += count;
  }
}

// Copy the inputs with each tile transposed, so that one pointer walks through all of its rows.
void TransposeTiles(const Product& product, float* tiles) {
  const int64_t depth = product.depth;
  std::vector<std::pair<int64_t, int>> spans;
  for (const Block& block : product.Blocks())
    ForEachTile(block.begin, block.end,
                [&](int64_t row, int count, int64_t) { spans.push_back({row, count}); });
  ForEachRow(spans.size(), kTileRows * depth, [&](int64_t at) {
    const int64_t row = spans[at].first;
    const int count = spans[at].second;
    const float* from = product.x + row * depth;
    float* to = tiles + row * depth;
    int64_t k = 0;
    // A whole vector is stored for each input, and the next input's covers its spare lanes.
    for (; count <= kLanes && k + 2 * kLanes <= depth; k += kLanes) {
      Floats square[kLanes];
      UNROLL
      for (int r = 0; r < kLanes; ++r)
        square[r] = Load<Floats>(from + std::min(r, count - 1) * depth + k);
      Transpose(square);
      UNROLL
      for (int i = 0; i < kLanes; ++i) Put(to + (k + i) * count, square[i]);
    }
    for (; k < depth; ++k)
      for (int r = 0; r < count; ++r) to[k * count + r] = from[r * depth + k];
  });
}

// panels: [panels, depth, kPanel].
template <typename Weight>
void Multiply(Product product, const Weight* panels) {
  const int64_t depth = product.depth, width = product.width;
  product.DropPadding();
  // A thread keeps room for an engine's step, but not for a trainer's whole batch.
  thread_local std::vector<float> kept;
  std::vector<float> passing;
  const float* x = product.x;
  if (const size_t size = product.rows * depth; product.rows > 1) {
    std::vector<float>& tiles = size > kMostKept ? passing : kept;
    tiles.resize(std::max(tiles.size(), size));
    TransposeTiles(product, tiles.data()), x = tiles.data();
  }
  product.ForEachPanel([&](int64_t begin, int64_t end, int64_t column, int64_t p, int64_t next) {
    const int64_t fetchers = std::min((end - begin + kTileRows - 1) / kTileRows, kFetchers);
    ForEachTile(begin, end, [&](int64_t row, int count, int64_t left) {
      int64_t ahead = next * depth + std::max<int64_t>(fetchers - left, 0) * depth / fetchers;
      auto multiply = left <= fetchers ? MultiplyTile<kTileRows, true, Weight>
                                       : MultiplyTile<kTileRows, false, Weight>;
      multiply(count, x + row * depth, panels + p * depth * kPanel, depth,
               product.out + row * width + column, width, std::min<int64_t>(kPanel, width - column),
               panels + ahead * kPanel, depth / fetchers);
    });
  });
}

}  // namespace
