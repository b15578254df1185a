// Write and read the items of a KV pool: the bits of float32, bfloat16 or e4m3.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"
#include "workers.h"

namespace {

// Round to the nearest e4m3 value, as `fp8.narrow` does.
uint8_t ToE4m3(float value) {
  if (!std::isfinite(value)) return 0x7F;
  float size = std::min(std::abs(value), 448.0f), shifted = size + 0x1p14f;
  uint32_t bits = Load<uint32_t>(&size);
  uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? Load<uint32_t>(&shifted) & 0xF : normal) | std::signbit(value) << 7;
}

uint16_t ToBfloat16(float value) {
  const uint32_t bits = Load<uint32_t>(&value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Round the first `count` floats to items, or a whole vector if there are more.
template <typename Item>
INLINE void PutItems(Item* to, int64_t count, Floats vector) {
  if constexpr (sizeof(Item) == 4) return PutSome((float*)to, count, vector);
  for (int lane = 0; lane < std::min<int64_t>(count, kLanes); ++lane)
    to[lane] = sizeof(Item) == 1 ? ToE4m3(vector[lane]) : ToBfloat16(vector[lane]);
}

// Write tokens' keys and values to their places in a pool. `store_tokens` has the contract.
// Latents have no values.
template <typename Item>
void Store(const float* keys, const float* values, const int32_t* write_at, int64_t num_tokens,
           Item* pool, int64_t heads, int64_t places, int64_t size) {
  constexpr float kLargest = sizeof(Item) == 2 ? 0x1.FEp127f : std::numeric_limits<float>::max();
  ForEachRow(num_tokens, 2 * heads * size, [&](int64_t token) {
    const int64_t at = write_at[token];
    if (at < 0 || at >= places) return;
    for (int64_t head = 0, from = token * heads * size; head < heads; ++head, from += size) {
      Item *key = pool + (head * places + at) * size, *value = key + heads * places * size;
      for (int64_t d = 0; d < size; d += kLanes) {
        if (!values) {
          PutItems(key + d, size - d, LoadSome(keys + from + d, size - d));
          continue;
        }
        const Floats given = LoadSome(values + from + d, size - d);
        const Ints is_sound = (given <= kLargest) & (given >= -kLargest);
        PutItems(key + d, size - d, is_sound ? LoadSome(keys + from + d, size - d) : Splat(NAN));
        PutItems(value + d, size - d, is_sound ? given : Floats{});
      }
    }
  });
}

// A vector of items, as floats.
template <typename Item>
INLINE Floats LoadItems(const Item* items) {
  if constexpr (sizeof(Item) == 4) {
    return Load<Floats>(items);
  } else if constexpr (sizeof(Item) == 2) {
    return (Floats)(LoadWidened(items) << 16);
  } else {
    Ints codes = LoadWidened(items);
    return (Floats)((Words)FromMinifloats<4>((Words)codes << 24) | (Words)((codes & 0x7F) == 0x7F));
  }
}

// Fewer items than a vector holds. Other lanes hold zeros.
template <typename Item>
__attribute__((noinline)) Floats LoadFewItems(const Item* items, int64_t count) {
  Item padded[kLanes] = {};
  std::copy_n(items, std::max<int64_t>(count, 0), padded);
  return LoadItems(padded);
}

// The first `count` items, or a whole vector if there are more.
template <typename Item>
INLINE Floats LoadItems(const Item* items, int64_t count) {
  return count < kLanes ? LoadFewItems(items, count) : LoadItems(items);
}

}  // namespace
