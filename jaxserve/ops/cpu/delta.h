// The gated delta rule, a token at a time. pallas_kernels/delta/reference.py has the formulas.
//
// Prompts, decodes and drafts all go through `StateSlice::Advance`, and accepted drafts through
// `Replay`, which rounds the state in the same way. A state's columns never meet, so each task
// takes a few of one head's, which stay in the cache from token to token.
#pragma once

#include <cmath>
#include <vector>

#include "vectors.h"
#include "workers.h"

namespace {

constexpr int kSliceVectors = 4, kSlice = kSliceVectors * kLanes;

// The arrays of `DeltaTokens`. For `Replay`, the values are the tokens' corrections.
struct DeltaTokens {
  const float *queries, *keys, *values, *log_decay, *strength;
  int64_t key_heads, group, key_dim, value_dim;
};

// Up to kSlice columns of one value head's state.
class StateSlice : DeltaTokens {
 public:
  static int64_t Count(const DeltaTokens& all) {
    return all.key_heads * all.group * ((all.value_dim + kSlice - 1) / kSlice);
  }

  StateSlice(const DeltaTokens& all, int64_t index)
      : DeltaTokens(all), head_(index % heads_), column_(index / heads_ * kSlice) {
    thread_local std::vector<Floats> scratch;
    scratch.resize(key_dim * kSliceVectors);
    rows_ = scratch.data();
  }

  // Take the columns of one of `states`, or zeros if the index is past their end.
  void Read(const float* states, int64_t index, int64_t num_states) {
    std::fill_n(rows_, key_dim * kSliceVectors, Floats{});
    if (index < 0 || index >= num_states) return;
    for (int64_t k = 0; k < key_dim; ++k) Take(states + StateRow(index, k), rows_ + k * kSliceVectors);
  }

  void Write(float* states, int64_t index, int64_t num_states) const {
    if (index < 0 || index >= num_states) return;
    for (int64_t k = 0; k < key_dim; ++k) Give(rows_ + k * kSliceVectors, states + StateRow(index, k));
  }

  // Run one token, and write its part of `out` and, unless that is null, of `corrections`.
  void Advance(int64_t token, float* out, float* corrections = nullptr) {
    const float *key = keys + KeyRow(token), decay = Decay(token);
    Floats recalled[kSliceVectors] = {}, correction[kSliceVectors] = {}, read[kSliceVectors] = {};
    for (int64_t k = 0; k < key_dim; ++k) UNROLL
    for (int v = 0; v < kSliceVectors; ++v)
      recalled[v] = Fma(rows_[k * kSliceVectors + v], key[k], recalled[v]);
    Take(values + ValueRow(token), correction);
    UNROLL
    for (int v = 0; v < kSliceVectors; ++v)
      correction[v] = (correction[v] - recalled[v] * decay) * strength[token * heads_ + head_];
    const float* query = queries + KeyRow(token);
    for (int64_t k = 0; k < key_dim; ++k) UNROLL
    for (int v = 0; v < kSliceVectors; ++v)
      read[v] = Fma(Update(k, v, decay, key[k], correction[v]), query[k], read[v]);
    Give(read, out + ValueRow(token));
    if (corrections) Give(correction, corrections + ValueRow(token));
  }

  // Change the state as `Advance` did for this token, from the corrections that it wrote.
  void Replay(int64_t token, const float* corrections) {
    const float *key = keys + KeyRow(token), decay = Decay(token);
    Floats correction[kSliceVectors] = {};
    Take(corrections + ValueRow(token), correction);
    for (int64_t k = 0; k < key_dim; ++k) UNROLL
    for (int v = 0; v < kSliceVectors; ++v) Update(k, v, decay, key[k], correction[v]);
  }

 private:
  INLINE Floats Update(int64_t k, int v, float decay, float key, Floats correction) {
    Floats& state = rows_[k * kSliceVectors + v];
    return state = Fma(correction, key, state * decay);
  }

  float Decay(int64_t token) const { return std::exp(log_decay[token * heads_ + head_]); }
  int64_t KeyRow(int64_t token) const { return (token * key_heads + head_ / group) * key_dim; }
  int64_t ValueRow(int64_t token) const { return (token * heads_ + head_) * value_dim + column_; }
  int64_t StateRow(int64_t index, int64_t k) const {
    return ((index * heads_ + head_) * key_dim + k) * value_dim + column_;
  }

  INLINE void Take(const float* from, Floats* to) const {
    UNROLL
    for (int v = 0; v < kSliceVectors; ++v)
      if (v * kLanes < width_) to[v] = LoadSome(from + v * kLanes, width_ - v * kLanes);
  }
  INLINE void Give(const Floats* from, float* to) const {
    UNROLL
    for (int v = 0; v < kSliceVectors; ++v)
      if (v * kLanes < width_) PutSome(to + v * kLanes, width_ - v * kLanes, from[v]);
  }

  const int64_t heads_ = key_heads * group, head_, column_;
  const int64_t width_ = std::min<int64_t>(kSlice, value_dim - column_);
  Floats* rows_;  // [key_dim, kSliceVectors]
};

template <typename Work>
void ForEachSlice(const DeltaTokens& tokens, Work work) {
  workers->Run(StateSlice::Count(tokens), [&](int64_t index) {
    StateSlice slice(tokens, index);
    work(slice);
  });
}

// A run of tokens, the state that it starts from, and two states that get its result.
struct Span {
  int32_t start, length, read, write, copy;
};

// Run spans in order, so that one may read the state that an earlier one wrote.
void RunSpans(const DeltaTokens& tokens, const Span* spans, int64_t num_spans, float* states,
              int64_t num_states, float* out) {
  ForEachSlice(tokens, [&](StateSlice& slice) {
    for (const Span* span = spans; span < spans + num_spans; ++span) {
      if (span->length <= 0 && span->write >= num_states) continue;
      slice.Read(states, span->read, num_states);
      for (int64_t i = 0; i < span->length; ++i) slice.Advance(span->start + i, out);
      slice.Write(states, span->write, num_states), slice.Write(states, span->copy, num_states);
    }
  });
}

// Run a tree of drafts from one state, which stays as it is. sees: [count, count], whether a token
// is another or descends from it. A token that does not see itself is padding.
void RunTree(const DeltaTokens& tokens, const bool* sees, int64_t count, const float* state,
             float* out, float* corrections) {
  ForEachSlice(tokens, [&](StateSlice& slice) {
    for (int64_t token = 0; token < count; ++token) {
      const bool* ancestors = sees + token * count;
      if (!ancestors[token]) continue;
      if (token == 0 || !ancestors[token - 1]) {
        slice.Read(state, 0, 1);
        for (int64_t earlier = 0; earlier < token; ++earlier)
          if (ancestors[earlier]) slice.Replay(earlier, corrections);
      }
      slice.Advance(token, out, corrections);
    }
  });
}

// Write the state as it is after the first `count` tokens, whose values are their corrections.
void FoldUpdates(const DeltaTokens& updates, int64_t count, const float* state, float* out) {
  ForEachSlice(updates, [&](StateSlice& slice) {
    slice.Read(state, 0, 1);
    for (int64_t token = 0; token < count; ++token) slice.Replay(token, updates.values);
    slice.Write(out, 0, 1);
  });
}

}  // namespace
