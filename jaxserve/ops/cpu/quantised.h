// Read a quantised matrix. `Quantised` has the contract, and `QuantisedPanels` the layout.
#pragma once

#include <numeric>

#include "dots.h"
#include "panels.h"
#include "vectors.h"

namespace {

constexpr int kRun = 32, kVectors = kPanel / kLanes, kWordsAhead = 32;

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

// One array of factors, from word `first` of each output. With no entries it is left out.
struct Factor {
  // As FACTOR_DTYPES in calls.py.
  enum Type { kFloat, kHalf, kBrain, kSigned, kUnsigned, kE4m3, kE4m3OverScale };

  Factor(const int32_t* place, int64_t depth)
      : first(place[0]), entries(place[1]), type(Type(place[2])),
        pace(((entries << 40) + depth - 1) / depth) {}

  // Calls use(vector, its factors) for each vector of a panel, at one input.
  template <typename Use>
  INLINE void ForEach(const uint32_t* panel, int64_t input, Use use) const {
    const uint32_t entry = input * pace >> 40;
    // `widen` finds the entry at the top of each lane.
    auto visit = [&](uint32_t per_word, auto widen) __attribute__((always_inline)) {
      const uint32_t* words = panel + (first + entry / per_word) * kPanel;
      const uint32_t above = (per_word - 1 - entry % per_word) * (32 / per_word);
      UNROLL
      for (int v = 0; v < kVectors; ++v) use(v, widen(Load<Words>(words + v * kLanes) << above));
    };
    if (type == kHalf)
      visit(2, FromHalves);
    else if (type == kUnsigned)
      visit(4, [](Words top) { return ToFloats((Ints)(top >> 24)); });
    else if (type == kSigned)
      visit(4, [](Words top) { return ToFloats((Ints)top >> 24); });
    else if (type == kBrain)
      visit(2, [](Words top) { return (Floats)(top & 0xFFFF0000u); });
    else if (type >= kE4m3)
      visit(4, [](Words top) { return FromMinifloats<4>(top & 0xFF000000u); });
    else
      visit(1, [](Words top) { return (Floats)top; });
  }

  int64_t first, entries;
  Type type;
  int64_t pace;
};

// A weight is code * scale - offset.
struct Line {
  Floats scale, offset;
};

// The 32 inputs of a panel whose codes are packed together.
struct Run {
  const uint32_t* panel;
  int64_t run;
};

struct QuantisedMatrix {
  const uint32_t* words;  // [panels, num_words, kPanel]
  int64_t num_words, first_high, first_code;
  Factor scale, step, zero, minimum, minimum_step;
  int32_t usual_zero;
  int64_t depth, group = Group(), run_words = num_words * kPanel * kRun / depth;

  // How many inputs share all their factors.
  int64_t Group() const {
    int64_t count = 1;
    for (const Factor* factor : {&scale, &step, &zero, &minimum, &minimum_step})
      if (factor->entries) count = std::lcm(count, factor->entries);
    return depth / count;
  }

  // Whether each weight is just (code - usual_zero) * scale.
  bool IsPlain() const { return !(step.entries | zero.entries | minimum.entries); }

  const uint32_t* Panel(int64_t index) const { return words + index * num_words * kPanel; }

  template <bool kIsPlain>
  INLINE void LinesAt(const uint32_t* panel, int64_t input, Line* lines) const {
    scale.ForEach(panel, input, [&](int v, Floats f) { lines[v] = {f, f * float(usual_zero)}; });
    if (!kIsPlain && !IsPlain()) Amend(panel, input, lines);
  }

  __attribute__((noinline)) void Amend(const uint32_t* panel, int64_t input, Line* lines) const {
    auto apply = [&](const Factor& factor, auto use) __attribute__((always_inline)) {
      if (factor.entries) factor.ForEach(panel, input, use);
    };
    if (step.type == Factor::kE4m3OverScale)
      return apply(step, [&](int v, Floats f) {
        lines[v].scale = f / lines[v].scale, lines[v].offset = lines[v].scale * float(usual_zero);
      });
    apply(step, [&](int v, Floats f) { lines[v].scale *= f, lines[v].offset *= f; });
    apply(zero, [&](int v, Floats f) { lines[v].offset = lines[v].scale * f; });
    apply(minimum, [&](int v, Floats f) { lines[v].offset = f; });
    apply(minimum_step, [&](int v, Floats f) { lines[v].offset *= f; });
  }

  // Byte b of each lane is the code of input 4 * quad + b of a run.
  template <int kBits, Coding kCoding = kInteger>
  INLINE Words Quad(Run at, int quad, int lane) const {
    const auto [panel, run] = at;
    const uint32_t *codes = panel + first_code * kPanel, *high = panel + first_high * kPanel;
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

  // Prefetch a run's share of the words, which at the end of a panel reach into the next one.
  template <int kBits, bool kIsPlain>
  INLINE void Fetch(Run at) const {
    constexpr int kLines = 2 * kBits + (kIsPlain ? 1 : 2);  // of 64 bytes, with the factors'
    const uint32_t* from = at.panel + (first_code + kWordsAhead) * kPanel + at.run * run_words;
    UNROLL
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(from + 16 * line);
  }
};

}  // namespace
