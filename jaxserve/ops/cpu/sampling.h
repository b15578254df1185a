// The sampler's passes over a vocabulary: the argmax, with or without noise, and top-k and top-p.
#pragma once

#include <cmath>
#include <vector>

#include "vectors.h"

namespace {

struct Best {
  float token_id, value;  // a float holds any id exactly
};

// The first of the largest values. If any is NaN, so is the result's value.
Best Argmax(const float* x, int64_t width) {
  Best best = {0, -kInfinity};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats values = LoadSome(x + i, width - i, -kInfinity);
    if (!Any(~(values <= best.value))) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (std::isnan(values[lane])) return {0, NAN};
      if (values[lane] > best.value) best = {float(i + lane), values[lane]};
    }
  }
  return best;
}

// The bits that `jax.random.bits` gives these indices under a Threefry-2x32 key.
INLINE Words RandomBits(const uint32_t* key, Words index) {
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  constexpr int kTurns[] = {13, 15, 26, 6, 17, 29, 16, 24};
  Words a = Words{} + keys[0], b = index + keys[1];
  UNROLL
  for (uint32_t block = 1; block <= 5; ++block) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int turn = kTurns[(block + 1) % 2 * 4 + i];
      a += b, b = (b << turn | b >> (32 - turn)) ^ a;
    }
    a += keys[block % 3], b += keys[(block + 1) % 3] + block;
  }
  return a ^ b;
}

// The argmax of x + `jax.random.gumbel(key)`, for values of at most 0.
//
// The noise of a uniform u is below -log(1 - u), which its exponent bounds. Only the few tokens
// that might beat the best so far get their logarithms taken.
Best NoisyArgmax(const float* x, int64_t width, const uint32_t* key) {
  constexpr float kMostNoise = 16, kLog2 = 0.6932f;
  Best best = {0, -kInfinity};
  Words index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  for (int64_t i = 0; i < width; i += kLanes, index += kLanes) {
    const Floats values = LoadSome(x + i, width - i, -kInfinity);
    if (!Any(values + kMostNoise > best.value)) continue;
    const Floats uniform = (Floats)(RandomBits(key, index) >> 9 | 0x3F800000) - 1;
    const Floats bound = values + ToFloats(127 - ((Ints)(1 - uniform) >> 23)) * kLog2;
    if (!Any(bound > best.value)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(bound[lane] > best.value)) continue;
      const float u = std::max(uniform[lane], std::numeric_limits<float>::min());
      const float noisy = values[lane] - std::log(-std::log(u));
      if (noisy > best.value) best = {float(i + lane), noisy};
    }
  }
  return best;
}

// `find_cutoff_xla` for one row. It finds the cutoff a digit at a time, from histograms.
int32_t FindCutoff(const float* x, int64_t width, float target, bool by_mass) {
  constexpr int kDigit = 11;
  struct Entry {
    uint32_t distance;
    float weight;
  };
  thread_local std::vector<Entry> entries;
  entries.resize(width);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats weights = by_mass ? Exp(LoadSome(x + i, width - i)) : Splat(1);
    for (int lane = 0; lane < std::min<int64_t>(kLanes, width - i); ++lane)
      entries[i + lane] = {Load<uint32_t>(x + i + lane) & 0x7FFFFFFF, weights[lane]};
  }
  uint32_t cutoff = 0;
  double closer = 0;
  auto end = entries.end();
  for (int high = 31; high > 0; high -= kDigit) {
    const int low = std::max(high - kDigit, 0);
    const uint32_t last = (1 << (high - low)) - 1;
    double histogram[1 << kDigit] = {};
    for (auto entry = entries.begin(); entry < end; ++entry)
      histogram[entry->distance >> low & last] += entry->weight;
    uint32_t digit = 0;
    while (digit < last && float(closer + histogram[digit]) < target) closer += histogram[digit++];
    cutoff |= digit << low;
    end = std::remove_if(entries.begin(), end,
                         [&](Entry entry) { return entry.distance >> low != cutoff >> low; });
  }
  return cutoff;
}

}  // namespace
