// Paged attention, in float32.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "pool.h"
#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kPage = 16, kMaxHeadSize = 512;
constexpr float kInfinity = std::numeric_limits<float>::infinity(), kNoScore = -1e30f;

// exp(x) for x <= 0, as 2^n times a series in the remainder. NaN stays NaN.
Floats Exp(Floats x) {
  constexpr float kRound = 12582912;  // adding 1.5 * 2^23 leaves an integer in the low bits
  Floats shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = Floats{} + 1.0f / 5040;
  UNROLL
  for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f})
    series = series * r + 1 / factorial;
  return x < -87 ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

template <size_t... kLane>
Floats SumPairs(Floats a, Floats b, std::index_sequence<kLane...>) {
  return Floats{(2 * kLane < kLanes ? a : b)[2 * kLane % kLanes]...} +
         Floats{(2 * kLane < kLanes ? a : b)[(2 * kLane + 1) % kLanes]...};
}

// Lane i of the result is the sum of vector i's lanes.
template <int kCount = kLanes>
Floats SumEach(const Floats* vectors) {
  if constexpr (kCount == 1)
    return *vectors;
  else
    return SumPairs(SumEach<kCount / 2>(vectors), SumEach<kCount / 2>(vectors + kCount / 2),
                    std::make_index_sequence<kLanes>());
}

// One call of paged attention, with the arguments that `PagedRows` describes.
// A *line* is one token's query for one head.
struct Attention {
  const float* queries;
  const char* pool;
  const int32_t *query_start, *query_len, *context_len, *page_table;
  const bool* tail_mask;
  const int32_t* first_seen;  // this and `sinks` may be null
  const float* sinks;
  float* out;
  int64_t item_bytes, kv_heads, group, size, num_pages, table_width, mask_width;
  bool is_causal;

  const char* Page(int half, int64_t head, int64_t page) const {
    page = std::clamp<int64_t>(page, 0, num_pages - 1);
    return pool + ((half * kv_heads + head) * num_pages + page) * item_bytes * kPage * size;
  }

  const float* Widened(const char* page, float* scratch) const {
    return WidenItems(page, item_bytes, kPage * size, scratch);
  }

  int32_t FirstSeen(int64_t token) const { return first_seen ? std::max(first_seen[token], 0) : 0; }

  float FirstTop(int64_t head, int64_t line) const {
    return sinks ? std::max(sinks[head * group + line % group], kNoScore) : kNoScore;
  }

  // Attend for a row of one token. It has too few lines to fill a vector, so the lanes hold a
  // head's values.
  void Decode(int64_t row, int64_t head, int64_t first_line, int lines) const {
    Floats sum[2 * kLanes][kMaxHeadSize / kLanes], total[2 * kLanes] = {}, lane;
    float top[2 * kLanes], scratch[2][kPage * kMaxHeadSize];
    int64_t token = query_start[row],
            place = ((token * kv_heads + head) * group + first_line) * size;
    int32_t reach = context_len[row] - (mask_width && !tail_mask[token * mask_width]);
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (int i = 0; i < lines; ++i) {
      top[i] = FirstTop(head, first_line + i), total[i][0] = top[i] > kNoScore;
      std::fill_n(sum[i], size / kLanes, Floats{});
    }
    const int32_t lowest = FirstSeen(token);
    const int32_t* pages = page_table + row * table_width + lowest / kPage;

    for (int32_t start = lowest / kPage * kPage; start < reach; start += kPage, ++pages) {
      const float* keys = Widened(Page(0, head, *pages), scratch[0]);
      const float* values = Widened(Page(1, head, *pages), scratch[1]);
      int64_t next = pages[start + kPage < reach], fetched = 0;
      const char *keys_ahead = Page(0, head, next), *values_ahead = Page(1, head, next);
      for (int first = 0; first < std::min(kPage, reach - start); first += kLanes)
        for (int i = 0; i < lines; ++i) {
          int count = std::min(kLanes, reach - start - first);
          Floats dots[kLanes] = {};
          for (int64_t d = 0; d < size; d += kLanes) {
            Floats query = Load<Floats>(queries + place + i * size + d);
            UNROLL
            for (int k = 0; k < kLanes; ++k)
              dots[k] += Load<Floats>(keys + (first + k) * size + d) * query;
          }
          Ints is_seen = (lane < float(count)) & (lane >= float(lowest - start - first));
          Floats scores = is_seen ? SumEach(dots) : Floats{} - kInfinity;
          float best = top[i];
          UNROLL
          for (int k = 0; k < kLanes; ++k) best = std::max(best, scores[k]);
          Floats decay = Exp(Floats{} + (top[i] - best)), weights = Exp(scores - best);
          top[i] = best, total[i] = total[i] * decay + weights;
          for (int64_t d = 0; d < size; d += kLanes) {
            Floats part = {};
            for (int k = 0; k < count; ++k)
              part += Load<Floats>(values + (first + k) * size + d) * weights[k];
            sum[i][d / kLanes] = sum[i][d / kLanes] * decay + part;
            for (int64_t end = fetched + 4 * kLanes * kLanes / lines; fetched < end; fetched += 64)
              __builtin_prefetch(keys_ahead + fetched), __builtin_prefetch(values_ahead + fetched);
          }
        }
    }
    for (int i = 0; i < lines; ++i) {
      float divisor = 0;
      for (int k = 0; k < kLanes; ++k) divisor += total[i][k];
      for (int64_t d = 0; d < size; ++d)
        out[place + i * size + d] = divisor == 0 ? 0 : sum[i][d / kLanes][d % kLanes] / divisor;
    }
  }

  // Attend for some lines of a longer row. Each lane holds a line, so the softmax runs down the
  // lanes and never across them.
  template <int kVectors>
  void Tile(int64_t row, int64_t head, int64_t first_line, int lines) const {
    constexpr int kAtOnce = kVectors == 1 || kLanes == 16 ? 8 : 4;
    Floats query[kMaxHeadSize][kVectors], sum[kMaxHeadSize][kVectors], score[kPage][kVectors];
    Floats top[kVectors], total[kVectors] = {}, decay[kVectors];
    Ints position[kVectors] = {}, firsts[kVectors] = {};
    float scratch[kPage * kMaxHeadSize];
    int32_t tail = context_len[row] - query_len[row], lowest = context_len[row], highest = 0;
    auto place = [&](int i) {
      int64_t line = first_line + i, token = query_start[row] + line / group;
      return ((token * kv_heads + head) * group + line % group) * size;
    };
    std::memset(query, 0, size * sizeof query[0]), std::memset(sum, 0, size * sizeof sum[0]);
    std::fill_n(top, kVectors, Floats{} + kNoScore);
    for (int i = 0; i < lines; ++i) {
      position[i / kLanes][i % kLanes] = tail + (first_line + i) / group;
      int32_t first = FirstSeen(query_start[row] + (first_line + i) / group);
      firsts[i / kLanes][i % kLanes] = first;
      lowest = std::min(lowest, first), highest = std::max(highest, first);
      float sink = FirstTop(head, first_line + i);
      top[i / kLanes][i % kLanes] = sink, total[i / kLanes][i % kLanes] = sink > kNoScore;
      const float* from = queries + place(i);
      for (int64_t d = 0; d < size; ++d) query[d][i / kLanes][i % kLanes] = from[d];
    }
    int32_t masked_end = tail + std::min<int64_t>(mask_width, query_len[row]);
    int32_t reach = std::max<int32_t>(tail + (first_line + lines - 1) / group + 1, masked_end);
    int32_t edge = mask_width ? tail : position[0][0] + 1;  // every line sees the keys before it
    if (!is_causal) edge = reach = context_len[row];
    const int32_t* pages = page_table + row * table_width + lowest / kPage;

    for (int32_t start = lowest / kPage * kPage; start < reach; start += kPage, ++pages) {
      int count = std::min(kPage, reach - start);
      const char* values_ahead = Page(1, head, *pages);
      const char* keys_ahead = Page(0, head, pages[start + kPage < reach]);
      const float* keys = Widened(Page(0, head, *pages), scratch);
      for (int first = 0; first < count; first += kAtOnce) {
        Floats sums[kAtOnce][kVectors] = {};
        for (int64_t d = 0; d < size; ++d, values_ahead += 4 * kAtOnce) {
          __builtin_prefetch(values_ahead);
          UNROLL
          for (int i = 0; i < kAtOnce * kVectors; ++i)
            sums[i / kVectors][i % kVectors] +=
                keys[(first + i / kVectors) * size + d] * query[d][i % kVectors];
        }
        UNROLL
        for (int i = 0; i < kAtOnce * kVectors; ++i)
          score[first + i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
      }
      for (int32_t key = start; key < std::min(start + count, highest); ++key)
        for (int v = 0; v < kVectors; ++v)
          score[key - start][v] = key < firsts[v] ? Floats{} - kInfinity : score[key - start][v];
      for (int32_t key = std::max(edge, start); key < start + count; ++key) {
        Floats* key_scores = score[key - start];
        if (key >= masked_end) {
          for (int v = 0; v < kVectors; ++v)
            key_scores[v] = position[v] < key ? Floats{} - kInfinity : key_scores[v];
        } else {
          for (int i = 0; i < lines; ++i)
            if (!tail_mask[(query_start[row] + (first_line + i) / group) * mask_width + key - tail])
              key_scores[i / kLanes][i % kLanes] = -kInfinity;
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        Floats best = top[v];
        for (int k = 0; k < count; ++k) best = score[k][v] > best ? score[k][v] : best;
        decay[v] = Exp(top[v] - best), top[v] = best, total[v] *= decay[v];
        for (int k = 0; k < count; ++k) total[v] += score[k][v] = Exp(score[k][v] - best);
      }
      const float* values = Widened(Page(1, head, *pages), scratch);
      for (int64_t d = 0; d < size; d += kAtOnce) {
        Floats sums[kAtOnce][kVectors];
        UNROLL
        for (int i = 0; i < kAtOnce * kVectors; ++i)
          sums[i / kVectors][i % kVectors] =
              sum[d + i / kVectors][i % kVectors] * decay[i % kVectors];
        for (int k = 0; k < count; ++k, keys_ahead += 4 * kAtOnce) {
          __builtin_prefetch(keys_ahead);
          UNROLL
          for (int i = 0; i < kAtOnce * kVectors; ++i)
            sums[i / kVectors][i % kVectors] +=
                values[k * size + d + i / kVectors] * score[k][i % kVectors];
        }
        UNROLL
        for (int i = 0; i < kAtOnce * kVectors; ++i)
          sum[d + i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
      }
    }
    for (int i = 0; i < lines; ++i) {
      float divisor = total[i / kLanes][i % kLanes], scale = divisor == 0 ? 0 : 1 / divisor;
      float* to = out + place(i);
      for (int64_t d = 0; d < size; ++d) to[d] = sum[d][i / kLanes][i % kLanes] * scale;
    }
  }

  void Run(int64_t num_rows) const {
    std::vector<std::pair<int64_t, int64_t>> tiles;  // row and first line
    for (int64_t row = 0; row < num_rows; ++row)
      for (int64_t line = 0; line < query_len[row] * group; line += 2 * kLanes)
        tiles.emplace_back(row, line);
    workers->Run(tiles.size() * kv_heads, [&](int64_t task) {
      auto [row, first] = tiles[task % tiles.size()];
      int lines = std::min<int64_t>(query_len[row] * group - first, 2 * kLanes);
      if (query_len[row] == 1)
        Decode(row, task / tiles.size(), first, lines);
      else if (lines <= kLanes)
        Tile<1>(row, task / tiles.size(), first, lines);
      else
        Tile<2>(row, task / tiles.size(), first, lines);
    });
  }
};

}  // namespace
