// A matmul, paged attention and the KV write for the CPU, in the vector extensions of GCC and Clang.
// Weights and KV are widened as they are read, and all arithmetic is float32.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;  // a tile's sums fill the registers
#elif defined(__AVX__)
constexpr int kLanes = 8, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif
constexpr int kPanel = 32;      // columns that lie together
constexpr int kBlockRows = 96;  // they stay in the cache while panels pass by
constexpr int kStreams = 4;     // one run of addresses cannot fill a core's share of the memory bus
constexpr int kPage = 16, kMaxHeadSize = 256;
constexpr auto kSpin = std::chrono::milliseconds(2);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
#define UNROLL _Pragma("GCC unroll 16")

template <typename Vector>
Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Waking a thread takes about as long as a small matmul. So workers spin between the calls of a
// step, and sleep once no call has come for `kSpin`. The caller never waits for one to wake.
class Workers {
 public:
  void Start(int count) {
    try {
      for (; size < count; ++size) std::thread([this] { Serve(); }).detach();
    } catch (const std::exception&) {  // those that did start will do
    }
  }

  void Run(int64_t count, const std::function<void(int64_t)>& task) {
    std::lock_guard<std::mutex> one_job(job_);
    task_ = &task, count_ = count, unfinished_ = count, untaken_ = count;
    if (sleepers_ && count > 1) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    while (TakeOne()) continue;
    while (unfinished_) std::this_thread::yield();
  }

  int size = 1;  // the caller included

 private:
  bool TakeOne() {
    int64_t left = untaken_;
    while (left > 0 && !untaken_.compare_exchange_weak(left, left - 1)) continue;
    if (left <= 0) return false;
    (*task_)(count_ - left);
    --unfinished_;
    return true;
  }

  void Serve() {
    for (auto busy = std::chrono::steady_clock::now();; std::this_thread::yield()) {
      if (TakeOne()) {
        while (TakeOne()) continue;
      } else if (std::chrono::steady_clock::now() - busy > kSpin) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [this] { return untaken_ > 0; });
        --sleepers_;
      } else {
        continue;
      }
      busy = std::chrono::steady_clock::now();
    }
  }

  std::mutex job_, sleep_;
  std::condition_variable wake_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> untaken_{0}, unfinished_{0}, sleepers_{0};
};

Workers& workers = *new Workers;  // never destroyed, since its threads outlive `main`

// Columns j and j + 16 of a panel. In bfloat16 they share a word, low half first.
void LoadPair(const uint16_t* line, int j, Floats& low, Floats& high) {
  Words both = Load<Words>(line + 2 * j);
  low = (Floats)(both << 16), high = (Floats)(both & 0xFFFF0000u);
}
void LoadPair(const float* line, int j, Floats& low, Floats& high) {
  low = Load<Floats>(line + j), high = Load<Floats>(line + j + kPanel / 2);
}

// Every output is one running sum over the depth, so it does not depend on the other rows.
// Meanwhile `num_ahead` lines of the next panel are fetched.
template <int kRows, typename Weight>
void MultiplyTile(int rows, const float* x, const Weight* panel, int64_t depth, float* out,
                  int64_t width, int64_t columns, const Weight* ahead, int64_t num_ahead) {
  if constexpr (kRows > 1)
    if (rows < kRows)
      return MultiplyTile<kRows - 1>(rows, x, panel, depth, out, width, columns, ahead, num_ahead);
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
      UNROLL
      for (size_t at = 0; at < sizeof(Weight) * kPanel; at += 64) __builtin_prefetch(later + at);
      UNROLL
      for (int p = 0; p < kPairs; ++p) {
        Floats low, high;
        LoadPair(line, (first + p) * kLanes, low, high);
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][p][0] += x[r * depth + k] * low;
          sums[r][p][1] += x[r * depth + k] * high;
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

// x: [rows, depth]; panels: [panels, depth, kPanel]; out: [rows, width].
template <typename Weight>
void Multiply(const float* x, const Weight* panels, float* out, int64_t rows, int64_t depth,
              int64_t width) {
  // Padding is rows of zeros at the end, and costs no arithmetic.
  auto is_zero = [](float value) { return value == 0; };
  for (; rows && std::all_of(x + (rows - 1) * depth, x + rows * depth, is_zero); --rows)
    std::fill_n(out + (rows - 1) * width, width, 0.0f);
  int64_t num_panels = (width + kPanel - 1) / kPanel;
  int64_t group = (num_panels + workers.size - 1) / workers.size;
  int64_t groups = (num_panels + group - 1) / group, blocks = (rows + kBlockRows - 1) / kBlockRows;
  workers.Run(blocks * groups, [&](int64_t task) {
    int64_t begin = task / groups * rows / blocks, end = (task / groups + 1) * rows / blocks;
    int64_t first = task % groups * group, tiles = (end - begin + kTileRows - 1) / kTileRows;
    int64_t last = std::min(first + group, num_panels);
    for (int64_t p = first; p < last; ++p)
      for (int64_t row = begin, left = tiles; left; --left) {
        int count = (end - row) / left;
        int64_t ahead = std::min(p + 1, last - 1) * depth + (tiles - left) * depth / tiles;
        MultiplyTile<kTileRows>(count, x + row * depth, panels + p * depth * kPanel, depth,
                                out + row * width + p * kPanel, width,
                                std::min<int64_t>(kPanel, width - p * kPanel),
                                panels + ahead * kPanel, depth / tiles);
        row += count;
      }
  });
}

ffi::Error Matmul(ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer panels,
                  ffi::ResultBufferR2<ffi::F32> out) {
  auto run = [&](auto* weights) {
    Multiply(x.typed_data(), weights, out->typed_data(), x.dimensions()[0], x.dimensions()[1],
             out->dimensions()[1]);
  };
  if (panels.element_type() == ffi::F32)
    run((const float*)panels.untyped_data());
  else
    run((const uint16_t*)panels.untyped_data());
  return ffi::Error::Success();
}

// For x <= 0, as 2^n times a series in the remainder. NaN stays NaN.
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

// `PagedRows` has the contract. A *line* is one token's query for one head.
struct Attention {
  const float* queries;
  ffi::AnyBuffer pool;
  const int32_t *query_start, *query_len, *context_len, *page_table;
  const bool* tail_mask;
  float* out;
  int64_t kv_heads, group, size, num_pages, table_width, mask_width;

  const char* Page(int half, int64_t head, int64_t page) const {
    int64_t bytes = ffi::ByteWidth(pool.element_type()) * kPage * size;
    page = std::clamp<int64_t>(page, 0, num_pages - 1);
    return (const char*)pool.untyped_data() + ((half * kv_heads + head) * num_pages + page) * bytes;
  }

  const float* Widened(const char* page, float* scratch) const {
    if (pool.element_type() == ffi::F32) return (const float*)page;
    for (int64_t i = 0; i < kPage * size; ++i) {
      uint32_t word = uint32_t{((const uint16_t*)page)[i]} << 16;
      scratch[i] = Load<float>(&word);
    }
    return scratch;
  }

  // A row of one token has too few lines to fill a vector, so here the lanes hold a head's values.
  void Decode(int64_t row, int64_t head, int64_t first_line, int lines) const {
    Floats sum[2 * kLanes][kMaxHeadSize / kLanes], total[2 * kLanes] = {}, lane;
    float top[2 * kLanes], scratch[2][kPage * kMaxHeadSize];
    int64_t token = query_start[row],
            place = ((token * kv_heads + head) * group + first_line) * size;
    int32_t reach = context_len[row] - (mask_width && !tail_mask[token * mask_width]);
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (int i = 0; i < lines; ++i) top[i] = -1e30f, std::fill_n(sum[i], size / kLanes, Floats{});
    const int32_t* pages = page_table + row * table_width;

    for (int32_t start = 0; start < reach; start += kPage, ++pages) {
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
          Floats scores = lane < float(count) ? SumEach(dots) : Floats{} - kInfinity;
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

  // Each lane holds a line, so the softmax runs down the lanes and never across them.
  template <int kVectors>
  void Tile(int64_t row, int64_t head, int64_t first_line, int lines) const {
    constexpr int kAtOnce = kVectors == 1 || kLanes == 16 ? 8 : 4;
    Floats query[kMaxHeadSize][kVectors], sum[kMaxHeadSize][kVectors], score[kPage][kVectors];
    Floats top[kVectors], total[kVectors] = {}, decay[kVectors];
    Ints position[kVectors] = {};
    float scratch[kPage * kMaxHeadSize];
    int32_t tail = context_len[row] - query_len[row];
    auto place = [&](int i) {
      int64_t line = first_line + i, token = query_start[row] + line / group;
      return ((token * kv_heads + head) * group + line % group) * size;
    };
    std::memset(query, 0, size * sizeof query[0]), std::memset(sum, 0, size * sizeof sum[0]);
    std::fill_n(top, kVectors, Floats{} - 1e30f);
    for (int i = 0; i < lines; ++i) {
      position[i / kLanes][i % kLanes] = tail + (first_line + i) / group;
      const float* from = queries + place(i);
      for (int64_t d = 0; d < size; ++d) query[d][i / kLanes][i % kLanes] = from[d];
    }
    int32_t masked_end = tail + std::min<int64_t>(mask_width, query_len[row]);
    int32_t reach = std::max<int32_t>(tail + (first_line + lines - 1) / group + 1, masked_end);
    int32_t edge = mask_width ? tail : position[0][0] + 1;  // every line sees the keys before it
    const int32_t* pages = page_table + row * table_width;

    for (int32_t start = 0; start < reach; start += kPage, ++pages) {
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
      for (int32_t key = std::max(edge, start); key < start + count; ++key) {
        Floats* own = score[key - start];
        if (key >= masked_end) {
          for (int v = 0; v < kVectors; ++v)
            own[v] = position[v] < key ? Floats{} - kInfinity : own[v];
        } else {
          for (int i = 0; i < lines; ++i)
            if (!tail_mask[(query_start[row] + (first_line + i) / group) * mask_width + key - tail])
              own[i / kLanes][i % kLanes] = -kInfinity;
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
};

using Rows = ffi::BufferR1<ffi::S32>;

// The queries come scaled.
ffi::Error PagedAttention(ffi::BufferR3<ffi::F32> queries, ffi::AnyBuffer pool, Rows query_start,
                          Rows query_len, Rows context_len, ffi::BufferR2<ffi::S32> page_table,
                          ffi::BufferR2<ffi::PRED> tail_mask, ffi::ResultBufferR3<ffi::F32> out) {
  auto shape = pool.dimensions();
  if (shape[3] != kPage || shape[4] > kMaxHeadSize || shape[4] % 16)
    return ffi::Error::InvalidArgument(
        "the pool's pages or heads have a size that is not supported");
  const Attention all{queries.typed_data(),
                      pool,
                      query_start.typed_data(),
                      query_len.typed_data(),
                      context_len.typed_data(),
                      page_table.typed_data(),
                      tail_mask.typed_data(),
                      out->typed_data(),
                      shape[1],
                      queries.dimensions()[1] / shape[1],
                      shape[4],
                      shape[2],
                      page_table.dimensions()[1],
                      tail_mask.dimensions()[1]};
  std::fill_n(all.out, out->element_count(), 0.0f);
  std::vector<std::pair<int64_t, int64_t>> tiles;  // row and first line
  for (size_t row = 0; row < query_len.element_count(); ++row)
    for (int64_t line = 0; line < all.query_len[row] * all.group; line += 2 * kLanes)
      tiles.emplace_back(row, line);
  workers.Run(tiles.size() * all.kv_heads, [&](int64_t task) {
    auto [row, first] = tiles[task % tiles.size()];
    int lines = std::min<int64_t>(all.query_len[row] * all.group - first, 2 * kLanes);
    if (all.query_len[row] == 1)
      all.Decode(row, task / tiles.size(), first, lines);
    else if (lines <= kLanes)
      all.Tile<1>(row, task / tiles.size(), first, lines);
    else
      all.Tile<2>(row, task / tiles.size(), first, lines);
  });
  return ffi::Error::Success();
}

// `store_tokens` has the contract. Items are the bits of bfloat16 or of float32.
template <typename Item>
void Store(const Item* keys, const Item* values, const int32_t* write_at, int64_t num_tokens,
           Item* pool, int64_t heads, int64_t places, int64_t size) {
  constexpr Item kExponent = 0x7F800000u >> (32 - 8 * sizeof(Item));
  constexpr Item kNan = kExponent >> 1 | kExponent;
  for (int64_t line = 0; line < num_tokens * heads; ++line, keys += size, values += size) {
    int64_t at = write_at[line / heads];
    if (at < 0 || at >= places) continue;
    Item *key = pool + (line % heads * places + at) * size, *value = key + heads * places * size;
    for (int64_t d = 0; d < size; ++d) {
      bool is_sound = (values[d] & kExponent) != kExponent;
      key[d] = is_sound ? keys[d] : kNan, value[d] = is_sound ? values[d] : 0;
    }
  }
}

// The result is the same buffer as the first argument.
ffi::Error StoreTokens(ffi::AnyBuffer, ffi::AnyBuffer keys, ffi::AnyBuffer values, Rows write_at,
                       ffi::Result<ffi::AnyBuffer> pool) {
  auto shape = pool->dimensions();
  auto run = [&](auto* items) {
    Store(decltype(items)(keys.untyped_data()), decltype(items)(values.untyped_data()),
          write_at.typed_data(), write_at.element_count(), items, shape[1], shape[2] * shape[3],
          shape[4]);
  };
  if (pool->element_type() == ffi::F32)
    run((uint32_t*)pool->untyped_data());
  else
    run((uint16_t*)pool->untyped_data());
  return ffi::Error::Success();
}

}  // namespace

extern "C" void jaxserve_start_threads(int count) { workers.Start(count); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_matmul, Matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_store_tokens, StoreTokens,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Rows>()
                                  .Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_paged_attention, PagedAttention,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::PRED>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>());
