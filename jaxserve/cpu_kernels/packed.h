// Read a quantised matrix. `Quantised` has the contract, and `PackedPanels` the layout.
#pragma once

#include "panels.h"
#include "vectors.h"

namespace {

constexpr int kRun = 32;

// One array of factors, [panels, entries, kPanel]. With no entries it is left out.
struct Factor {
  enum Type { kFloat, kHalf, kBrain, kSigned, kUnsigned };

  Factor(const void* data, Type type, int64_t entries, int64_t depth)
      : data(data), type(type), entries(entries), pace(((entries << 40) + depth - 1) / depth) {}

  // For a vector of outputs from `lane` on, at one input.
  INLINE Floats At(int64_t panel, int64_t input, int lane) const {
    int64_t at = (panel * entries + (input * pace >> 40)) * kPanel + lane;
    if (type == kHalf) return LoadHalves((const uint16_t*)data + at);
    if (type == kUnsigned) return ToFloats(LoadWidened((const uint8_t*)data + at));
    if (type == kSigned) return ToFloats(LoadWidened((const int8_t*)data + at));
    if (type == kBrain) return (Floats)(LoadWidened((const uint16_t*)data + at) << 16);
    return Load<Floats>((const float*)data + at);
  }

  void Fetch(int64_t panel, int64_t input) const {
    int64_t bytes = type == kFloat ? 4 : type < kSigned ? 2 : 1;
    __builtin_prefetch((const char*)data + (panel * entries + (input * pace >> 40)) * kPanel * bytes);
  }

  const void* data;
  Type type;
  int64_t entries, pace;
};

// A weight is code * scale - offset.
struct Line {
  Floats scale, offset;
};

struct Packed {
  const uint32_t *codes, *high;  // [panels, words, kPanel]
  Factor scale, step, zero, minimum, minimum_step;
  float usual_zero;
  int64_t depth;

  // The fewest inputs that share all their factors.
  int64_t Group() const {
    return depth / std::max({scale.entries, step.entries, zero.entries, minimum.entries,
                             minimum_step.entries});
  }

  INLINE Line LineAt(int64_t panel, int64_t input, int lane) const {
    Floats gain = scale.At(panel, input, lane);
    if (step.entries) gain *= step.At(panel, input, lane);
    if (!minimum.entries)
      return {gain, zero.entries ? gain * zero.At(panel, input, lane) : gain * usual_zero};
    Floats offset = minimum.At(panel, input, lane);
    return {gain, minimum_step.entries ? offset * minimum_step.At(panel, input, lane) : offset};
  }

  // Byte b of each lane is the code of input 4 * quad + b of a run. Runs count from the first panel.
  template <int kBits>
  INLINE Words Quad(int64_t run, int quad, int lane) const {
    if constexpr (kBits == 8) return Load<Words>(codes + (run * 8 + quad) * kPanel + lane);
    Words low = Load<Words>(codes + (run * 4 + quad % 4) * kPanel + lane) >> quad / 4 * 4;
    low &= 0x0F0F0F0Fu;
    if constexpr (kBits == 5 || kBits == 6) {
      constexpr int kExtra = kBits - 4;
      Words rest = Load<Words>(high + (run * kExtra + quad * kExtra / 8) * kPanel + lane);
      low |= (rest >> quad * kExtra % 8 & 0x01010101u * ((1 << kExtra) - 1)) << 4;
    }
    return low;
  }

  // A share of a panel for each `run` of it, from several places at once.
  template <int kBits>
  INLINE void Fetch(int64_t panel, int64_t run) const {
    constexpr int kLines = (kBits == 8 ? 8 : 4) * kPanel * 4 / 64, kEach = kLines / kStreams;
    int64_t runs = depth / kRun;
    const char* start = (const char*)codes + (panel * runs * kLines + run * kEach) * 64;
    UNROLL
    for (int i = 0; i < kLines; ++i)
      __builtin_prefetch(start + (i / kEach * runs * kEach + i % kEach) * 64);
    if constexpr (kBits == 5 || kBits == 6) UNROLL
    for (int i = 0; i < 2 * (kBits - 4); ++i)
      __builtin_prefetch(high + (panel * runs + run) * (kBits - 4) * kPanel + 16 * i);
    scale.Fetch(panel, run * kRun);
  }
};

}  // namespace
