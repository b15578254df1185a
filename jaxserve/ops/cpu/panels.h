// What the matmuls share: outputs cut into panels, and how panels and rows go to the threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kPanel = 32;      // columns that lie together
constexpr int kBlockRows = 96;  // they stay in the cache while panels pass by
// With several shares of the panels, a thread that is held up takes fewer. But a few rows wait for
// memory, and the first panel of each share is not prefetched.
constexpr int kSharesForAThread = 3, kFewRows = 32;

// Consecutive rows that meet one matrix of a stack.
struct Block {
  int64_t begin, end, matrix;
};

// The inputs and outputs of one matmul. x: [rows, depth]; out: [rows, width].
// With no `sizes`, all rows are multiplied by the only matrix.
struct Product {
  const float* x;
  float* out;
  int64_t rows, depth, width;
  const int32_t* sizes;
  int64_t num_sizes;

  // Zero the outputs of padding and leave it out of `rows`, so that it costs no arithmetic.
  // Padding is the rows after the last group, or with no groups the rows of zeros at the end.
  void DropPadding() {
    int64_t kept = num_sizes ? std::min<int64_t>(rows, std::reduce(sizes, sizes + num_sizes)) : rows;
    while (!num_sizes && kept && IsZero(kept - 1)) --kept;
    std::fill(out + kept * width, out + rows * width, 0.0f);
    rows = kept;
  }

  bool IsZero(int64_t row) const {
    Words bits = {};
    for (int64_t i = 0; i < depth; i += kLanes)
      bits |= (Words)LoadSome(x + row * depth + i, depth - i);
    return !Any(bits << 1 != 0);
  }

  std::vector<Block> Blocks() const {
    std::vector<Block> blocks;
    for (int64_t matrix = 0, first = 0; first < rows; ++matrix) {
      int64_t size = num_sizes ? std::min<int64_t>(sizes[matrix], rows - first) : rows;
      for (int64_t i = 0, count = (size + kBlockRows - 1) / kBlockRows; i < count; ++i)
        blocks.push_back({first + i * size / count, first + (i + 1) * size / count, matrix});
      first += size;
    }
    return blocks;
  }

  // Calls work(first row, end row, first column, panel, the panel that this thread takes next).
  // Panels count from the first matrix's first.
  template <typename Work>
  void ForEachPanel(Work work) const {
    const std::vector<Block> blocks = Blocks();
    int64_t num_panels = (width + kPanel - 1) / kPanel;
    const int64_t most_shares = workers->size * (rows > kFewRows ? kSharesForAThread : 1);
    int64_t share = (num_panels + most_shares - 1) / most_shares;
    int64_t shares = (num_panels + share - 1) / share;
    workers->Run(blocks.size() * shares, [&](int64_t task) {
      auto [begin, end, matrix] = blocks[task / shares];
      int64_t first = task % shares * share, last = std::min(first + share, num_panels);
      for (int64_t p = first, base = matrix * num_panels; p < last; ++p)
        work(begin, end, p * kPanel, base + p, base + std::min(p + 1, last - 1));
    });
  }
};

}  // namespace
