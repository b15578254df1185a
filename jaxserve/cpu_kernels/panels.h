// What the matmuls share: outputs cut into panels, and how panels and rows go to the threads.
#pragma once

#include <algorithm>

#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kPanel = 32;      // columns that lie together
constexpr int kBlockRows = 96;  // they stay in the cache while panels pass by

// Padding is rows of zeros at the end, and costs no arithmetic. -> the rows before it.
int64_t ClearPadding(const float* x, float* out, int64_t rows, int64_t depth, int64_t width) {
  auto is_zero = [](const float& value) { return Load<uint32_t>(&value) << 1 == 0; };
  for (; rows && std::all_of(x + (rows - 1) * depth, x + rows * depth, is_zero); --rows)
    std::fill_n(out + (rows - 1) * width, width, 0.0f);
  return rows;
}

// Calls work(first row, end row, panel, the panel that this thread takes next).
template <typename Work>
void ForEachPanel(int64_t rows, int64_t width, Work work) {
  int64_t num_panels = (width + kPanel - 1) / kPanel;
  int64_t group = (num_panels + workers->size - 1) / workers->size;
  int64_t groups = (num_panels + group - 1) / group, blocks = (rows + kBlockRows - 1) / kBlockRows;
  workers->Run(blocks * groups, [&](int64_t task) {
    int64_t begin = task / groups * rows / blocks, end = (task / groups + 1) * rows / blocks;
    int64_t first = task % groups * group, last = std::min(first + group, num_panels);
    for (int64_t p = first; p < last; ++p) work(begin, end, p, std::min(p + 1, last - 1));
  });
}

}  // namespace
