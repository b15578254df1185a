// Paged attention in float32, with one order of summation for prompts, decodes and drafts.
//
// A score is one running sum over the head's dimensions. The softmax subtracts the largest of all
// of a query's scores, and its total and each output are running sums over the keys, oldest first.
// A hidden key adds an exact zero. So neither the pages, nor the other queries of a tile, nor the
// gap before a hedge's keys can change a bit of the result.
#pragma once

#include <algorithm>
#include <vector>

#include "pool.h"
#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kPage = 16;
constexpr int kStrip = 2 * kLanes;                    // the keys, or dimensions, of a block of sums
constexpr int kBlockLines = kLanes == 8 ? 6 : 12;     // a block's sums fill the registers
constexpr int kTileLines = 96, kTileScores = 3 << 16;  // a tile's scores should stay in the cache
constexpr int kValuesAtOnce = 64;                     // keys whose values are widened together
constexpr float kNoScore = -1e30f;

// For each line: sums[line] += factors[line][i] * strips[i], for each i below `count` in turn.
// Sums and strips have kStrip floats each, and the strips lie end to end.
template <bool kAdds, int kLines = kBlockLines>
void SumProducts(int lines, const float* factors, int64_t factor_stride, const float* strips,
                 int64_t count, float* sums, int64_t sum_stride) {
  if constexpr (kLines > 1)
    if (lines < kLines)
      return SumProducts<kAdds, kLines - 1>(lines, factors, factor_stride, strips, count, sums,
                                            sum_stride);
  Floats low[kLines], high[kLines];
  UNROLL
  for (int line = 0; line < kLines; ++line) {
    low[line] = kAdds ? Load<Floats>(sums + line * sum_stride) : Floats{};
    high[line] = kAdds ? Load<Floats>(sums + line * sum_stride + kLanes) : Floats{};
  }
  _Pragma("GCC unroll 4")
  for (int64_t i = 0; i < count; ++i, strips += kStrip) {
    const Floats first = Load<Floats>(strips), second = Load<Floats>(strips + kLanes);
    UNROLL
    for (int line = 0; line < kLines; ++line) {
      const Floats factor = Splat(factors[line * factor_stride + i]);
      low[line] = Fma(first, factor, low[line]), high[line] = Fma(second, factor, high[line]);
    }
  }
  UNROLL
  for (int line = 0; line < kLines; ++line)
    Put(sums + line * sum_stride, low[line]), Put(sums + line * sum_stride + kLanes, high[line]);
}

int64_t RoundUp(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// The arguments of one call; `PagedRows` has their contract.
struct Attention {
  const float* queries;
  const void* pool;
  const int32_t *query_start, *query_len, *context_len, *page_table;
  const bool* tail_mask;
  const int32_t* first_seen;  // or null, as the sinks may be
  const float* sinks;
  float* out;
  int64_t kv_heads, group, size, num_pages, table_width, mask_width;
  bool is_causal;
};

// Some consecutive lines of one row and one KV head. A *line* is one token's query for one head.
template <typename Item>
class Tile : Attention {
 public:
  Tile(const Attention& all, int64_t row, int64_t head, int64_t first_line, int lines)
      : Attention(all), row_(row), head_(head), first_line_(first_line), lines_(lines) {
    for (int line = 0; line < lines; ++line)
      begin_ = std::min(begin_, FirstSeen(line)), end_ = std::max(end_, Reach(line));
    begin_ = std::min(begin_, end_);
    stride_ = RoundUp(end_ - begin_, 2 * kStrip) + kStrip;  // so that lines share no cache set
    thread_local std::vector<Floats> scratch;
    const size_t needed = (lines * (stride_ + 2 * width_) + kValuesAtOnce * width_) / kLanes;
    if (scratch.size() < needed) scratch.resize(needed);
    scores_ = (float*)scratch.data(), scaled_ = scores_ + lines * stride_;
    sums_ = scaled_ + lines * width_, strips_ = sums_ + lines * width_;
  }

  void Run() {
    Score();
    for (int64_t key = begin_; key < begin_ + kStrip; ++key) Prefetch(1, key);
    float totals[kTileLines] = {};
    for (int line = 0; line < lines_; ++line) totals[line] = Exponentiate(line);
    for (int line = 0; line < lines_; line += kLanes) AddUp(line, totals);
    Mix();
    for (int line = 0; line < lines_; ++line) {
      const float scale = totals[line] == 0 ? 0 : 1 / totals[line];
      float* to = out + Place(line);
      for (int64_t d = 0; d < size; d += kLanes)
        PutSome(to + d, size - d, Load<Floats>(sums_ + line * width_ + d) * scale);
    }
  }

 private:
  int64_t Offset(int line) const { return (first_line_ + line) / group; }
  int64_t Token(int line) const { return query_start[row_] + Offset(line); }
  int64_t QueryHead(int line) const { return head_ * group + (first_line_ + line) % group; }
  int64_t Place(int line) const {
    return (Token(line) * kv_heads * group + QueryHead(line)) * size;
  }
  int64_t FirstSeen(int line) const {
    return first_seen ? std::max(first_seen[Token(line)], 0) : 0;
  }

  // The line sees no key from this one on.
  int64_t Reach(int line) const {
    return is_causal ? std::max(tail_ + Offset(line) + 1, masked_end_) : context_len[row_];
  }

  // Half 0 of the pool has the keys, and half 1 the values. Later keys are read as the last one.
  const Item* Items(int half, int64_t key) const {
    const uint64_t at = std::min(key, end_ - 1);
    const int64_t listed = page_table[row_ * table_width + at / kPage];
    const int64_t first = (half * kv_heads + head_) * num_pages;
    const int64_t page = first + std::clamp<int64_t>(listed, 0, num_pages - 1);
    return (const Item*)pool + (page * kPage + at % kPage) * size;
  }

  // It must be inlined, or the compiler would drop the call as having no effect.
  INLINE void Prefetch(int half, int64_t key) const {
    const char* bytes = (const char*)Items(half, key);
    for (size_t at = 0; at < size * sizeof(Item); at += 64) __builtin_prefetch(bytes + at);
  }

  // Fill `scores_`. Keys are transposed a strip at a time, so that each lane holds one key.
  void Score() {
    const float scale = 1 / std::sqrt(double(size));
    for (int64_t key = begin_; key < begin_ + kStrip; ++key) Prefetch(0, key);
    for (int line = 0; line < lines_; ++line) {
      const float* query = queries + Place(line);
      for (int64_t d = 0; d < size; d += kLanes)
        Put(scaled_ + line * width_ + d, LoadSome(query + d, size - d) * scale);
    }
    for (int64_t first = begin_; first < end_; first += kStrip) {
      for (int half = 0; half < kStrip; half += kLanes) {
        const Item* keys[kLanes];
        for (int k = 0; k < kLanes; ++k)
          keys[k] = Items(0, first + half + k), Prefetch(0, first + half + k + kStrip);
        auto transpose = [&](int64_t d, int64_t count) __attribute__((always_inline)) {
          Floats square[kLanes];
          UNROLL
          for (int k = 0; k < kLanes; ++k) square[k] = LoadItems(keys[k] + d, count);
          Transpose(square);
          UNROLL
          for (int k = 0; k < kLanes; ++k) Put(strips_ + (d + k) * kStrip + half, square[k]);
        };
        int64_t d = 0;
        for (; d + kLanes <= size; d += kLanes) transpose(d, kLanes);
        if (d < size) transpose(d, size - d);
      }
      for (int line = 0; line < lines_; line += kBlockLines)
        SumProducts<false>(lines_ - line, scaled_ + line * width_, width_, strips_, size,
                           scores_ + line * stride_ + (first - begin_), stride_);
    }
  }

  // Turn a line's scores into weights, zero for hidden keys. Returns the weight of its sink.
  float Exponentiate(int line) {
    float* scores = scores_ + line * stride_;
    const int64_t count = RoundUp(end_ - begin_, kLanes);
    auto hide = [&](int64_t from, int64_t to) {
      for (int64_t key = std::max(from, begin_); key < std::min(to, begin_ + count); ++key)
        scores[key - begin_] = -kInfinity;
    };
    hide(begin_, FirstSeen(line)), hide(Reach(line), begin_ + count);
    for (int64_t key = tail_; key < masked_end_; ++key)
      if (!tail_mask[Token(line) * mask_width + key - tail_]) hide(key, key + 1);
    const float sink = sinks ? sinks[QueryHead(line)] : -kInfinity;
    Floats best = Splat(std::max(kNoScore, sink));
    for (int64_t k = 0; k < count; k += kLanes) best = Max(Load<Floats>(scores + k), best);
    const float top = MaxLanes(best);
    for (int64_t k = 0; k < count; k += kLanes)
      Put(scores + k, Exp(Load<Floats>(scores + k) - top));
    return Exp(Splat(sink - top))[0];
  }

  // Add a vector of lines' weights to their totals. They are transposed, so a lane holds one line.
  void AddUp(int first_line, float* totals) const {
    const float* weights[kLanes];
    for (int i = 0; i < kLanes; ++i)
      weights[i] = scores_ + std::min(first_line + i, lines_ - 1) * stride_;
    Floats sums = Load<Floats>(totals + first_line);
    for (int64_t k = 0; k < end_ - begin_; k += kLanes) {
      Floats square[kLanes];
      UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Load<Floats>(weights[i] + k);
      Transpose(square);
      UNROLL
      for (int i = 0; i < kLanes; ++i) sums += square[i];
    }
    Put(totals + first_line, sums);
  }

  // Fill `sums_` with each line's weighted sum of the values.
  void Mix() {
    std::fill_n(sums_, lines_ * width_, 0.0f);
    const int64_t at_once = lines_ > kBlockLines ? kValuesAtOnce : kPage;
    for (int64_t first = begin_; first < end_; first += at_once) {
      const int64_t count = std::min(at_once, end_ - first);
      for (int64_t k = 0; k < count; ++k) {
        const Item* value = Items(1, first + k);
        Prefetch(1, first + k + kStrip);
        for (int64_t d = 0; d < width_; d += kStrip) {
          float* to = strips_ + d * kValuesAtOnce + k * kStrip;
          Put(to, LoadItems(value + d, size - d));
          Put(to + kLanes, LoadItems(value + d + kLanes, size - d - kLanes));
        }
      }
      for (int line = 0; line < lines_; line += kBlockLines)
        for (int64_t d = 0; d < width_; d += kStrip)
          SumProducts<true>(lines_ - line, scores_ + line * stride_ + (first - begin_), stride_,
                            strips_ + d * kValuesAtOnce, count, sums_ + line * width_ + d, width_);
    }
  }

  const int64_t row_, head_, first_line_;
  const int lines_;
  const int64_t tail_ = context_len[row_] - query_len[row_];
  const int64_t masked_end_ = tail_ + std::min<int64_t>(mask_width, query_len[row_]);
  const int64_t width_ = RoundUp(size, kStrip);
  int64_t begin_ = context_len[row_], end_ = 0;  // the keys that any line sees
  int64_t stride_;                               // from one line's scores to the next's
  float *scores_, *scaled_, *sums_, *strips_;
};

// Attend all rows. Tokens that belong to no row get zeros.
template <typename Item>
void Attend(const Attention& all, int64_t num_rows, int64_t num_tokens) {
  struct Lines {
    int64_t row, first, count;
  };
  std::vector<Lines> tiles;
  std::vector<bool> has_row(num_tokens);
  for (int64_t row = 0; row < num_rows; ++row) {
    if (all.query_len[row] <= 0) continue;
    std::fill_n(has_row.begin() + all.query_start[row], all.query_len[row], true);
    const int64_t lines = all.query_len[row] * all.group;
    const int64_t fitting = kTileScores / all.context_len[row] / kBlockLines * kBlockLines;
    const int64_t each = std::clamp<int64_t>(fitting, kTileLines / 2, kTileLines);
    for (int64_t first = (lines - 1) / each * each; first >= 0; first -= each)  // the longest first
      tiles.push_back({row, first, std::min(each, lines - first)});
  }
  const int64_t width = all.kv_heads * all.group * all.size;
  for (int64_t token = 0; token < num_tokens; ++token)
    if (!has_row[token]) std::fill_n(all.out + token * width, width, 0.0f);
  workers->Run(tiles.size() * all.kv_heads, [&](int64_t task) {
    auto [row, first, count] = tiles[task % tiles.size()];
    Tile<Item>(all, row, task / tiles.size(), first, count).Run();
  });
}

}  // namespace
