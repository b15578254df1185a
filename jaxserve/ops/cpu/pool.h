// Write and read the items of a KV pool: the bits of float32, bfloat16 or e4m3.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace {

// Round to e4m3, as `fp8.narrow` does.
uint8_t ToE4m3(float value) {
  if (!std::isfinite(value)) return 0x7F;
  float size = std::min(std::abs(value), 448.0f), shifted = size + 0x1p14f;
  uint32_t bits = Load<uint32_t>(&size);
  uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? Load<uint32_t>(&shifted) & 0xF : normal) | std::signbit(value) << 7;
}

// The bits that a pool stores for a value. For bfloat16 it truncates, as the values come rounded.
template <typename Item>
Item ToItem(float value) {
  if constexpr (sizeof(Item) == 1) return ToE4m3(value);
  return Load<uint32_t>(&value) >> (32 - 8 * sizeof(Item));
}

// Write keys and values into the pool, as `store_tokens` does.
template <typename Item>
void Store(const float* keys, const float* values, const int32_t* write_at, int64_t num_tokens,
           Item* pool, int64_t heads, int64_t places, int64_t size) {
  for (int64_t line = 0; line < num_tokens * heads; ++line, keys += size, values += size) {
    int64_t at = write_at[line / heads];
    if (at < 0 || at >= places) continue;
    Item *key = pool + (line % heads * places + at) * size, *value = key + heads * places * size;
    for (int64_t d = 0; d < size; ++d) {
      bool is_sound = std::isfinite(values[d]);
      key[d] = ToItem<Item>(is_sound ? keys[d] : NAN);
      value[d] = ToItem<Item>(is_sound ? values[d] : 0);
    }
  }
}

// Return the items as floats: in place if they are float32, or else widened into `scratch`.
const float* WidenItems(const char* items, int64_t item_bytes, int64_t count, float* scratch) {
  if (item_bytes == 4) return (const float*)items;
  for (int64_t i = 0; i < count; i += kLanes) {
    Words wide;
    if (item_bytes == 2) {
      wide = (Words)LoadWidened((const uint16_t*)items + i) << 16;
    } else {
      Ints codes = LoadWidened((const uint8_t*)items + i);
      wide = (Words)FromMinifloats<4>((Words)codes << 24) | (Words)((codes & 0x7F) == 0x7F);
    }
    std::memcpy(scratch + i, &wide, sizeof wide);
  }
  return scratch;
}

}  // namespace
