// Add each token's LoRA product to a matmul's result. An adapter's tokens share one read of it.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kTeam = 4;                         // tokens in a task
constexpr int kAbreast = kLanes == 16 ? 4 : 2;  // sums for each token; it divides the highest rank

// Up to kTeam tokens of one adapter, which one task computes.
struct Team {
  int adapter, count, tokens[kTeam];
};

// One call of the kernel. A token's sums run in the same order in a team of any size, so its result
// does not depend on its neighbours.
struct LowRank {
  float* out;              // [tokens, width]
  const float* x;          // [tokens, depth]
  const int32_t* adapter;  // [tokens], negative for none
  const float* down;       // [adapters, parts, max_rank, depth]
  const float* up;         // [adapters, max_rank, width]
  const int32_t* ranks;    // [adapters, parts]
  const int32_t* runs;     // [num_runs, 2]: the end of some outputs, and their part
  int64_t parts, max_rank, depth, width, num_runs;

  void Run(int64_t num_tokens, int64_t num_adapters) const {
    std::vector<Team> teams;
    std::vector<int> open(num_adapters, -1);
    for (int token = 0; token < num_tokens; ++token) {
      const int slot = adapter[token];
      if (slot < 0 || !*std::max_element(ranks + slot * parts, ranks + (slot + 1) * parts))
        continue;
      if (open[slot] < 0 || teams[open[slot]].count == kTeam)
        open[slot] = teams.size(), teams.push_back({slot, 0});
      Team& team = teams[open[slot]];
      team.tokens[team.count++] = token;
    }
    if (teams.size()) workers->Run(teams.size(), [&](int64_t at) { Add<kTeam>(teams[at]); });
  }

  template <int kCount>
  void Add(const Team& team) const {
    if constexpr (kCount > 1)
      if (team.count < kCount) return Add<kCount - 1>(team);
    thread_local std::vector<float> scratch;
    scratch.resize(parts * max_rank * kCount);
    float* narrow = scratch.data();  // [parts, max_rank, kCount]
    const int32_t* part_ranks = ranks + team.adapter * parts;
    for (int64_t part = 0; part < parts; ++part)
      for (int64_t k = part * max_rank; k < part * max_rank + part_ranks[part]; k += kAbreast)
        Narrow<kCount>(team, down + (team.adapter * parts * max_rank + k) * depth,
                       narrow + k * kCount);
    for (int64_t run = 0, at = 0; run < num_runs; ++run) {
      const int64_t end = runs[2 * run], part = runs[2 * run + 1], rank = part_ranks[part];
      const float* reduced = narrow + part * max_rank * kCount;
      for (; at + kAbreast * kLanes <= end; at += kAbreast * kLanes)
        Widen<kCount, kAbreast>(team, reduced, rank, at, kLanes);
      for (; at + kLanes <= end; at += kLanes) Widen<kCount, 1>(team, reduced, rank, at, kLanes);
      if (at < end) Widen<kCount, 1>(team, reduced, rank, at, end - at);
      at = end;
    }
  }

  // Multiply the team's inputs by kAbreast lines of `down` -> [kAbreast, kCount].
  template <int kCount>
  void Narrow(const Team& team, const float* lines, float* narrow) const {
    Floats sums[kAbreast][kCount] = {};
    auto add = [&](int64_t i, int count) __attribute__((always_inline)) {
      UNROLL
      for (int k = 0; k < kAbreast; ++k) {
        __builtin_prefetch(lines + (kAbreast + k) * depth + i);
        const Floats weights = LoadSome(lines + k * depth + i, count);
        UNROLL
        for (int t = 0; t < kCount; ++t)
          sums[k][t] =
              Fma(weights, LoadSome(x + team.tokens[t] * depth + i, count), sums[k][t]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= depth; at += kLanes) add(at, kLanes);
    if (at < depth) add(at, depth - at);
    UNROLL
    for (int k = 0; k < kAbreast; ++k) UNROLL
    for (int t = 0; t < kCount; ++t) {
      const Floats lanes = sums[k][t];
      float sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
      narrow[k * kCount + t] = sum;
    }
  }

  // Add `narrow` times `up` to kItems vectors of `count` outputs each, from output `at` on.
  template <int kCount, int kItems>
  INLINE void Widen(const Team& team, const float* narrow, int64_t rank, int64_t at,
                    int count) const {
    const float* line = up + team.adapter * max_rank * width + at;
    Floats sums[kItems][kCount] = {};
    for (int64_t k = 0; k < rank; ++k, line += width) UNROLL
    for (int i = 0; i < kItems; ++i) {
      __builtin_prefetch(line + (2 * kItems + i) * kLanes);
      const Floats weights = LoadSome(line + i * kLanes, count);
      UNROLL
      for (int t = 0; t < kCount; ++t)
        sums[i][t] = Fma(weights, narrow[k * kCount + t], sums[i][t]);
    }
    UNROLL
    for (int i = 0; i < kItems; ++i) UNROLL
    for (int t = 0; t < kCount; ++t) {
      float* to = out + team.tokens[t] * width + at + i * kLanes;
      const Floats total = LoadSome(to, count) + sums[i][t];
      std::memcpy(to, &total, count * sizeof(float));
    }
  }
};

}  // namespace
