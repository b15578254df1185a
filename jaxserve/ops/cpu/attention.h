// Paged attention in float32, with one order of summation for prompts, decodes and drafts.
//
// A score is one running sum over the head's dimensions. The softmax subtracts the largest of all
// of a query's scores, and its total and each output are running sums over the keys, oldest first.
// A hidden key adds an exact zero. So neither the pages, nor the other queries of a tile, nor the
// gap before a hedge's keys can change a bit of the result.
//
// A *line* is one token's query for one head, and a *tile* is some consecutive lines of one row and
// one KV head. The two kinds of tile do the same arithmetic, and differ in what a vector holds.
#pragma once

#include <algorithm>
#include <vector>

#include "pool.h"
#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kPage = 16, kPagesAhead = 2;
constexpr int kFewLines = kLanes == 16 ? 8 : 6;
constexpr int kWideVectors = 3, kSumsAbreast = kLanes == 8 ? 4 : 8;  // their sums fill the registers
constexpr float kNoScore = -1e30f;

// Floats that are read at(i, k).
struct Grid {
  const float* first;
  int64_t i_stride, k_stride;
  INLINE float at(int i, int64_t k) const { return first[i * i_stride + k * k_stride]; }
};

// Prefetches a later page in small steps. A burst would hold up the arithmetic until it was served.
struct Fetcher {
  const char* next;
  int64_t step;
  INLINE void Step() { __builtin_prefetch(next), next += step; }
};

// sums[i] += factors.at(i, k) * rows[k], for each k below `count` in turn. Each sum and each row
// has kVectors vectors, and lies `stride` floats after the one before. Each k takes `kSteps` steps.
template <int kSums, int kVectors, bool kAdds, int kSteps = 1>
INLINE void SumProducts(Grid factors, const float* rows, int64_t count, int64_t stride,
                        float* sums, Fetcher& fetcher) {
  Floats held[kSums][kVectors];
  UNROLL
  for (int i = 0; i < kSums; ++i) UNROLL
  for (int v = 0; v < kVectors; ++v)
    held[i][v] = kAdds ? Load<Floats>(sums + i * stride + v * kLanes) : Floats{};
  _Pragma("GCC unroll 2")
  for (int64_t k = 0; k < count; ++k, rows += stride) {
    UNROLL
    for (int step = 0; step < kSteps; ++step) fetcher.Step();
    UNROLL
    for (int i = 0; i < kSums; ++i) UNROLL
    for (int v = 0; v < kVectors; ++v)
      held[i][v] = Fma(Load<Floats>(rows + v * kLanes), factors.at(i, k), held[i][v]);
  }
  UNROLL
  for (int i = 0; i < kSums; ++i) UNROLL
  for (int v = 0; v < kVectors; ++v) Put(sums + i * stride + v * kLanes, held[i][v]);
}

int64_t RoundUp(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// Widen a page of items, [kPage, size], to floats, [kPage, width].
template <typename Item>
void WidenPage(const void* page, int64_t size, int64_t width, float* out) {
  for (int key = 0; key < kPage; ++key)
    for (int64_t d = 0; d < width; d += kLanes)
      Put(out + key * width + d, LoadItems((const Item*)page + key * size + d, size - d));
}

// The arguments of one call; `PagedRows` has their contract.
struct Attention {
  const float* queries;
  const void* pool;
  const int32_t *query_start, *query_len, *context_len, *page_table;
  const bool* tail_mask;
  const int32_t *first_seen, *num_ahead;  // or null, as the next two may be
  const float *sinks, *bias;
  float* out;
  int64_t item_bytes, kv_heads, group, size, num_pages, table_width, mask_width, bias_width;
  int64_t halves;  // of the pool. With one, the keys are the values too.
};

// A tile's place among the queries and the pages, and its scratch memory.
class Tile : protected Attention {
 public:
  // The scratch has room for `held_lines`.
  Tile(const Attention& all, int64_t row, int64_t head, int64_t first_line, int lines,
       int held_lines)
      : Attention(all), row_(row), head_(head), first_line_(first_line), lines_(lines) {
    for (int line = 0; line < lines; ++line)
      begin_ = std::min(begin_, FirstSeen(line)), end_ = std::max(end_, Reach(line));
    begin_ = std::min(begin_, end_) / kPage * kPage, num_keys_ = RoundUp(end_ - begin_, kPage);
    for (int key = 0; key < kPagesAhead * kPage; key += kPage)
      for (int64_t at = 0; at < page_bytes_; at += 64) __builtin_prefetch(Stored(kKeys, key) + at);
    thread_local std::vector<Floats> scratch;
    const size_t needed = (held_lines * (num_keys_ + 2 * width_) + kPage * width_) / kLanes;
    if (scratch.size() < needed) scratch.resize(needed);
    scores_ = (float*)scratch.data(), scaled_ = scores_ + held_lines * num_keys_;
    sums_ = scaled_ + held_lines * width_, widened_ = sums_ + held_lines * width_;
    std::fill(scaled_, widened_, 0.0f);
  }

 protected:
  enum Half { kKeys, kValues };

  int64_t Offset(int line) const { return (first_line_ + line) / group; }
  int64_t Token(int line) const { return query_start[row_] + Offset(line); }
  int64_t QueryHead(int line) const { return head_ * group + (first_line_ + line) % group; }
  int64_t Place(int line) const {
    return (Token(line) * kv_heads * group + QueryHead(line)) * size;
  }
  float Sink(int line) const { return sinks ? sinks[QueryHead(line)] : -kInfinity; }
  int64_t FirstSeen(int line) const {
    return first_seen ? std::max(first_seen[Token(line)], 0) : 0;
  }

  int64_t Position(int line) const { return tail_ + Offset(line); }
  int64_t LastAhead(int line) const {
    const int64_t count = num_ahead ? num_ahead[Token(line)] : 0;
    return std::min<int64_t>(Position(line) + count, context_len[row_] - 1);
  }

  // The line sees no key from this one on.
  int64_t Reach(int line) const { return std::max(LastAhead(line) + 1, masked_end_); }

  // Add any bias to a line's scores, which lie `stride` apart, and give unseen keys -inf.
  void Hide(int line, float* scores, int64_t stride) const {
    if (bias) {
      const float* by_distance = bias + QueryHead(line) * bias_width;
      const int64_t first = begin_ - Position(line) + bias_width / 2;
      for (int64_t k = 0; k < num_keys_; ++k)
        scores[k * stride] += by_distance[std::clamp<int64_t>(first + k, 0, bias_width - 1)];
    }
    auto hide = [&](int64_t from, int64_t to) {
      for (int64_t key = std::max(from, begin_); key < std::min(to, begin_ + num_keys_); ++key)
        scores[(key - begin_) * stride] = -kInfinity;
    };
    hide(begin_, FirstSeen(line)), hide(Reach(line), begin_ + num_keys_);
    const bool* sees = tail_mask + Token(line) * mask_width;
    for (int64_t key = tail_; key < masked_end_; ++key)
      if (!sees[key - tail_] && (key <= Position(line) || key > LastAhead(line))) hide(key, key + 1);
  }

  // The page that starts `key` keys after the tile's first. The values follow the last keys.
  const char* Stored(Half half, int64_t key) const {
    if (half == kKeys && key >= num_keys_) half = kValues, key -= num_keys_;
    const int64_t at = std::max<int64_t>(std::min(begin_ + key, end_ - 1), 0) / kPage;
    const int64_t page = std::clamp<int64_t>(page_table[row_ * table_width + at], 0, num_pages - 1);
    return (const char*)pool + ((half * (halves - 1) * kv_heads + head_) * num_pages + page) * page_bytes_;
  }

  // That page as floats, [kPage, width_].
  const float* Page(Half half, int64_t key) const {
    if (item_bytes == 4 && size == width_) return (const float*)Stored(half, key);
    auto widen = item_bytes == 4   ? WidenPage<uint32_t>
                 : item_bytes == 2 ? WidenPage<uint16_t>
                                   : WidenPage<uint8_t>;
    return widen(Stored(half, key), size, width_, widened_), widened_;
  }

  // For the page that is kPagesAhead after this one, with so many items to a step.
  Fetcher Ahead(Half half, int64_t key, int items) const {
    return {Stored(half, key + kPagesAhead * kPage), items * item_bytes};
  }

  const int64_t row_, head_, first_line_;
  const int lines_;
  const int64_t tail_ = context_len[row_] - query_len[row_];
  const int64_t masked_end_ = tail_ + std::min<int64_t>(mask_width, query_len[row_]);
  const int64_t width_ = RoundUp(size, 2 * kLanes), page_bytes_ = kPage * size * item_bytes;
  const float scale_ = 1 / std::sqrt(double(size));
  int64_t begin_ = context_len[row_], end_ = 0;  // the keys that any line sees, from a page's start
  int64_t num_keys_;                             // in whole pages
  float *scores_, *scaled_, *sums_, *widened_;
};

// A tile of up to kFewLines, as in a decode. A vector holds keys for the scores, and then dimensions.
template <int kLines>
class NarrowTile : Tile {
 public:
  NarrowTile(const Attention& all, int64_t row, int64_t head, int64_t first_line, int lines)
      : Tile(all, row, head, first_line, lines, kLines) {}

  void Run() {
    for (int line = 0; line < lines_; ++line) {
      const float* query = queries + Place(line);
      for (int64_t d = 0; d < size; d += kLanes)
        Put(scaled_ + line * width_ + d, LoadSome(query + d, size - d) * scale_);
    }
    for (int64_t key = 0; key < num_keys_; key += kPage) Score(key);
    float totals[kLines] = {};
    for (int line = 0; line < lines_; ++line) totals[line] = Exponentiate(line);
    for (int64_t key = 0; key < num_keys_; key += kPage) Mix(key, totals);
    for (int line = 0; line < lines_; ++line) {
      const float gain = totals[line] == 0 ? 0 : 1 / totals[line];
      float* to = out + Place(line);
      for (int64_t d = 0; d < size; d += kLanes)
        PutSome(to + d, size - d, Load<Floats>(sums_ + line * width_ + d) * gain);
    }
  }

 private:
  // Score one page, whose keys are transposed in the registers.
  void Score(int64_t key) {
    const float* keys = Page(kKeys, key);
    Fetcher fetcher = Ahead(kKeys, key, kLanes);
    const int64_t width = width_;
    for (int first = 0; first < kPage; first += kLanes) {
      Floats sums[kLines] = {};
      for (int64_t d = 0; d < width; d += kLanes) {
        Floats square[kLanes];
        UNROLL
        for (int k = 0; k < kLanes; ++k) square[k] = Load<Floats>(keys + (first + k) * width + d);
        Transpose(square);
        UNROLL
        for (int k = 0; k < kLanes; ++k) {
          fetcher.Step();
          UNROLL
          for (int line = 0; line < kLines; ++line)
            sums[line] = Fma(square[k], scaled_[line * width + d + k], sums[line]);
        }
      }
      UNROLL
      for (int line = 0; line < kLines; ++line)
        Put(scores_ + line * num_keys_ + key + first, sums[line]);
    }
  }

  // Turn a line's scores into weights, zero for hidden keys. Returns the weight of its sink.
  float Exponentiate(int line) {
    float* scores = scores_ + line * num_keys_;
    Hide(line, scores, 1);
    Floats best = Splat(std::max(kNoScore, Sink(line)));
    for (int64_t k = 0; k < num_keys_; k += kLanes) best = Max(Load<Floats>(scores + k), best);
    const float top = MaxLanes(best);
    for (int64_t k = 0; k < num_keys_; k += kLanes)
      Put(scores + k, Exp(Load<Floats>(scores + k) - top));
    return Exp(Splat(Sink(line) - top))[0];
  }

  // Add one page's weights to the totals, and its weighted values to the sums.
  void Mix(int64_t key, float* __restrict totals) {
    const float* values = Page(kValues, key);
    Fetcher fetcher = Ahead(kValues, key, kLanes);
    const int64_t count = std::min<int64_t>(kPage, end_ - begin_ - key);
    const Grid weights{scores_ + key, num_keys_, 1};
    for (int64_t d = 0; d < width_; d += 2 * kLanes)
      SumProducts<kLines, 2, true, 2>(weights, values + d, count, width_, sums_ + d, fetcher);
    for (int64_t k = 0; k < count; ++k) UNROLL
    for (int line = 0; line < kLines; ++line) totals[line] += weights.at(line, k);
  }
};

// A tile of a prompt or of drafts. A vector holds lines, so keys and values are read as they lie.
template <int kVectors>
class WideTile : Tile {
  static constexpr int kLines = kVectors * kLanes;

 public:
  WideTile(const Attention& all, int64_t row, int64_t head, int64_t first_line, int lines)
      : Tile(all, row, head, first_line, lines, kLines) {}

  void Run() {
    Floats top[kVectors], totals[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) ReadQueries(v * kLanes);
    for (int64_t key = 0; key < num_keys_; key += kPage) Score(key);
    for (int line = 0; line < lines_; ++line) {
      Hide(line, scores_ + line, kLines);
      totals[line / kLanes][line % kLanes] = Sink(line);
    }
    UNROLL
    for (int v = 0; v < kVectors; ++v) top[v] = Max(totals[v], Splat(kNoScore));
    for (int64_t k = 0; k < num_keys_; ++k) UNROLL
    for (int v = 0; v < kVectors; ++v)
      top[v] = Max(Load<Floats>(scores_ + k * kLines + v * kLanes), top[v]);
    for (int v = 0; v < kVectors; ++v) totals[v] = Exp(totals[v] - top[v]);
    for (int64_t key = 0; key < num_keys_; key += kPage) Mix(key, top, totals);
    for (int v = 0; v < kVectors; ++v) Write(v * kLanes, totals[v] == 0 ? Floats{} : 1 / totals[v]);
  }

 private:
  // Fill `scaled_`, [width_, kLines], for one vector of lines. Spare lanes repeat the last line.
  void ReadQueries(int first) {
    const float* lines[kLanes];
    for (int i = 0; i < kLanes; ++i) lines[i] = queries + Place(std::min(first + i, lines_ - 1));
    for (int64_t d = 0; d < size; d += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = LoadSome(lines[i] + d, size - d) * scale_;
      Transpose(square);
      for (int i = 0; i < kLanes; ++i) Put(scaled_ + (d + i) * kLines + first, square[i]);
    }
  }

  void Score(int64_t key) {
    const float* keys = Page(kKeys, key);
    Fetcher fetcher = Ahead(kKeys, key, kSumsAbreast);
    for (int first = 0; first < kPage; first += kSumsAbreast)
      SumProducts<kSumsAbreast, kVectors, false>({keys + first * width_, width_, 1}, scaled_, width_,
                                             kLines, scores_ + (key + first) * kLines, fetcher);
  }

  // Turn one page's scores into weights, and add them and its weighted values up.
  void Mix(int64_t key, const Floats* __restrict top, Floats* __restrict totals) {
    const float* values = Page(kValues, key);
    Fetcher fetcher = Ahead(kValues, key, kSumsAbreast);
    const int64_t count = std::min<int64_t>(kPage, end_ - begin_ - key);
    float* weights = scores_ + key * kLines;
    for (int k = 0; k < count; ++k) UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats weight = Exp(Load<Floats>(weights + k * kLines + v * kLanes) - top[v]);
      Put(weights + k * kLines + v * kLanes, weight), totals[v] += weight;
    }
    for (int64_t d = 0; d < size; d += kSumsAbreast)
      SumProducts<kSumsAbreast, kVectors, true>({values + d, 1, width_}, weights, count, kLines,
                                            sums_ + d * kLines, fetcher);
  }

  void Write(int first, Floats gain) {
    float* lines[kLanes];
    const int count = std::min(kLanes, lines_ - first);
    for (int i = 0; i < count; ++i) lines[i] = out + Place(first + i);
    for (int64_t d = 0; d < size; d += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = Load<Floats>(sums_ + (d + i) * kLines + first) * gain;
      Transpose(square);
      for (int i = 0; i < count; ++i) PutSome(lines[i] + d, size - d, square[i]);
    }
  }
};

template <typename Kind>
void RunTile(const Attention& all, int64_t row, int64_t head, int64_t first_line, int lines) {
  Kind(all, row, head, first_line, lines).Run();
}

// The smallest kind of tile that holds so many lines.
auto TileFor(int lines) {
  if (lines > 2 * kLanes) return RunTile<WideTile<3>>;
  if (lines > kFewLines) return lines > kLanes ? RunTile<WideTile<2>> : RunTile<WideTile<1>>;
  if (lines > 4) return RunTile<NarrowTile<kFewLines>>;
  return lines > 3 ? RunTile<NarrowTile<4>> : RunTile<NarrowTile<3>>;
}

// Attend all rows. Tokens that belong to no row get zeros.
void Attend(const Attention& all, int64_t num_rows, int64_t num_tokens) {
  constexpr int64_t kTileLines = kWideVectors * kLanes;
  struct Lines {
    int64_t row, first, count;
  };
  std::vector<Lines> tiles;
  std::vector<bool> has_row(num_tokens);
  for (int64_t row = 0; row < num_rows; ++row) {
    if (all.query_len[row] <= 0) continue;
    std::fill_n(has_row.begin() + all.query_start[row], all.query_len[row], true);
    const int64_t lines = all.query_len[row] * all.group;
    for (int64_t first = RoundUp(lines, kTileLines); (first -= kTileLines) >= 0;)  // longest first
      tiles.push_back({row, first, std::min(kTileLines, lines - first)});
  }
  const int64_t width = all.kv_heads * all.group * all.size;
  for (int64_t token = 0; token < num_tokens; ++token)
    if (!has_row[token]) std::fill_n(all.out + token * width, width, 0.0f);
  workers->Run(tiles.size() * all.kv_heads, [&](int64_t task) {
    auto [row, first, count] = tiles[task % tiles.size()];
    TileFor(count)(all, row, task / tiles.size(), first, count);
  });
}

}  // namespace
