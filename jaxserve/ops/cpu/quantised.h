// Read a quantised matrix. `Quantised` has the contract, and `QuantisedPanels` the layout.
#pragma once

#include <numeric>

#include "dots.h"
#include "panels.h"
#include "vectors.h"

namespace {

constexpr int kRun = 32, kVectors = kPanel / kLanes, kRunsAhead = 8;

// What a code stands for: itself, a small float, or one of IQ4's levels.
enum Coding { kInteger, kMinifloat, kLevel };

// Replace each byte, a code of fp4 or IQ4, by the integer that it stands for plus the type's zero.
constexpr int kFp4Zero = 12, kIq4Zero = 128;
constexpr uint32_t kFp4Table[] = {0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608};
constexpr uint32_t kIq4Table[] = {0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5};
template <Coding kCoding>
INLINE Words FromTable(Words codes) {
  constexpr const uint32_t* kTable = kCoding == kLevel ? kIq4Table : kFp4Table;
  Words table;
  UNROLL
  for (int i = 0; i < kLanes; ++i) table[i] = kTable[i % 4];
#if defined(X86)
  return (Words)X86(shuffle_epi8, (Register)table, (Register)codes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  for (size_t i = 0; i < sizeof table; ++i)
    ((uint8_t*)&table)[i] = ((const uint8_t*)kTable)[((const uint8_t*)&codes)[i]];
  return table;
#endif
}

// One array of factors, [panels, entries, kPanel]. With no entries it is left out.
struct Factor {
  enum Type { kFloat, kHalf, kBrain, kSigned, kUnsigned };

  Factor(const void* data, Type type, int64_t entries, int64_t depth)
      : data(data), type(type), entries(entries), pace(((entries << 40) + depth - 1) / depth) {}

  // Calls use(vector, its factors) for each vector of a panel, at one input.
  template <typename Use>
  INLINE void ForEach(int64_t panel, int64_t input, Use use) const {
    int64_t at = (panel * entries + (input * pace >> 40)) * kPanel;
    auto visit = [&](auto* items, auto widen) __attribute__((always_inline)) {
      __builtin_prefetch(items + at + 2 * kRunsAhead * kPanel);
      UNROLL
      for (int v = 0; v < kVectors; ++v) use(v, widen(items + at + v * kLanes));
    };
    auto as_count = [](auto* from) { return ToFloats(LoadWidened(from)); };
    if (type == kHalf)
      visit((const uint16_t*)data, LoadHalves);
    else if (type == kUnsigned)
      visit((const uint8_t*)data, as_count);
    else if (type == kSigned)
      visit((const int8_t*)data, as_count);
    else if (type == kBrain)
      visit((const uint16_t*)data, [](auto* from) { return (Floats)(LoadWidened(from) << 16); });
    else
      visit((const float*)data, Load<Floats>);
  }

  const void* data;
  Type type;
  int64_t entries, pace;
};

// A weight is code * scale - offset.
struct Line {
  Floats scale, offset;
};

struct QuantisedMatrix {
  const uint32_t *codes, *high;  // [panels, words, kPanel]
  Factor scale, step, zero, minimum, minimum_step;
  float usual_zero;
  int64_t depth, group = Group();

  // How many inputs share all their factors.
  int64_t Group() const {
    int64_t count = 1;
    for (const Factor* factor : {&scale, &step, &zero, &minimum, &minimum_step})
      if (factor->entries) count = std::lcm(count, factor->entries);
    return depth / count;
  }

  INLINE void LinesAt(int64_t panel, int64_t input, Line* lines) const {
    scale.ForEach(panel, input, [&](int v, Floats f) { lines[v] = {f, f * usual_zero}; });
    if (step.entries | zero.entries | minimum.entries) Amend(panel, input, lines);
  }

  __attribute__((noinline)) void Amend(int64_t panel, int64_t input, Line* lines) const {
    auto apply = [&](const Factor& factor, auto use) __attribute__((always_inline)) {
      if (factor.entries) factor.ForEach(panel, input, use);
    };
    apply(step, [&](int v, Floats f) { lines[v].scale *= f, lines[v].offset *= f; });
    apply(zero, [&](int v, Floats f) { lines[v].offset = lines[v].scale * f; });
    apply(minimum, [&](int v, Floats f) { lines[v].offset = f; });
    apply(minimum_step, [&](int v, Floats f) { lines[v].offset *= f; });
  }

  // Byte b of each lane is the code of input 4 * quad + b of a run. Runs count from the first panel.
  template <int kBits, Coding kCoding = kInteger>
  INLINE Words Quad(int64_t run, int quad, int lane) const {
    if constexpr (kBits == 8) return Load<Words>(codes + (run * 8 + quad) * kPanel + lane);
    Words low = Load<Words>(codes + (run * 4 + quad % 4) * kPanel + lane) >> quad / 4 * 4;
    low &= 0x0F0F0F0Fu;
    if constexpr (kBits == 5 || kBits == 6) {
      constexpr int kExtra = kBits - 4;
      Words rest = Load<Words>(high + (run * kExtra + quad * kExtra / 8) * kPanel + lane);
      low |= (rest >> quad * kExtra % 8 & 0x01010101u * ((1 << kExtra) - 1)) << 4;
    }
    return kCoding == kInteger ? low : FromTable<kCoding>(low);
  }

  // Prefetch the codes that lie kRunsAhead runs after this one.
  template <int kBits>
  INLINE void Fetch(int64_t run) const {
    auto fetch = [&](const uint32_t* words, int per_run) __attribute__((always_inline)) {
      UNROLL
      for (int at = 0; at < per_run * kPanel; at += 16)
        __builtin_prefetch(words + (run + kRunsAhead) * per_run * kPanel + at);
    };
    fetch(codes, kBits == 8 ? 8 : 4);
    fetch(high, kBits % 4);
  }
};

}  // namespace
