// The product with a quantised matrix.
//
// A *part* is the few inputs whose weights share their factors, up to a run of 32. The weights
// are unpacked once and meet every row in turn, so one loop serves a single row and a prompt alike.
// Each row is rounded by itself, and no output depends on another row.
#pragma once

#include <type_traits>
#include <vector>

#include "dots.h"
#include "quantised.h"

namespace {

// One row's inputs for a part: kInputs of them, as bytes or shorts times a scale.
// The zero of a *plain* matrix is a constant, so it is taken off as an integer, at no cost.
template <typename Input, int kInputs, bool kIsPlain>
struct Rounded {
  int32_t words[kInputs * sizeof(Input) / 4];
  float scale;
  std::conditional_t<kIsPlain, int32_t, float> sum;  // of the inputs; if plain, times minus the zero

  void Set(const float* x, int32_t zero) {
    constexpr float kLargest = (1 << (8 * sizeof(Input) - 1)) - 1, kRound = 12582912;
    int32_t top = 0, total = 0;  // as integers, so that a NaN wins and reaches the result
    for (int i = 0; i < kInputs; ++i) top = std::max(top, Load<int32_t>(x + i) & 0x7FFFFFFF);
    scale = Load<float>(&top) / kLargest;
    float gain = scale > 1e-36f ? 1 / scale : 0;
    Input inputs[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      float shifted = x[i] * gain + kRound;  // adding 1.5 * 2^23 leaves an integer in the low bits
      total += inputs[i] = Load<int32_t>(&shifted);
    }
    if constexpr (sizeof(Input) == 2)  // as `Shorts` pairs them
      for (int i = 0; i < kInputs; i += 4) std::swap(inputs[i + 1], inputs[i + 2]);
    std::memcpy(words, inputs, sizeof words);
    sum = kIsPlain ? -zero * total : total;
  }

  // What a dot product with these inputs starts from.
  INLINE Ints Start() const { return kIsPlain ? Ints{} + int32_t(sum) : Ints{}; }

  INLINE Floats Added(Floats so_far, Ints dot, const Line& line) const {
    if constexpr (kIsPlain) return Fma(ToFloats(dot), line.scale * scale, so_far);
    return Fma(Fma(ToFloats(dot), line.scale, -(line.offset * float(sum))), scale, so_far);
  }
};

// Codes of 4 to 6 bits meet inputs of 8.
template <int kCodeBits, int kCount, bool kPlain = false, Coding kCoding = kInteger>
struct Bytes {
  static constexpr int kBits = kCodeBits, kInputs = kCount, kRowsAtOnce = kRowsAbreast;
  static constexpr bool kIsPlain = kPlain;
  typedef Rounded<int8_t, kInputs, kPlain> Row;
  Words weights[kInputs / 4];
  Line line;

  INLINE void Unpack(const QuantisedMatrix& matrix, Run run, int first, int lane) {
    UNROLL
    for (int i = 0; i < kInputs / 4; ++i)
      weights[i] = matrix.Quad<kBits, kCoding>(run, first + i, lane);
  }
  template <int kWords>
  INLINE Ints Dot(Ints sum, const Row& row, int first) const {
    constexpr int kWeightBits = kCoding == kMinifloat ? 5 : kBits;
    return DotBytes<kWeightBits, kWords>(sum, weights + first, row.words + first);
  }
  INLINE Floats Added(Floats so_far, const Row& row) const {
    return row.Added(so_far, Dot<sizeof row.words / 4>(row.Start(), row, 0), line);
  }
};

// Codes or levels of 8 bits meet inputs of 16, whose rounding adds nothing to the weights' error.
template <int kCodeBits, int kCount, bool kPlain = false, Coding kCoding = kInteger>
struct Shorts {
  static constexpr int kBits = kCodeBits, kInputs = kCount;
  // Its weights may not fit the registers, so several rows share each load of one.
  static constexpr int kRowsAtOnce = kCount == kRun ? 4 : kRowsAbreast;
  static constexpr bool kIsPlain = kPlain;
  typedef Rounded<int16_t, kInputs, kPlain> Row;
  Words weights[kInputs / 2];
  Line line;

  INLINE void Unpack(const QuantisedMatrix& matrix, Run run, int first, int lane) {
    UNROLL
    for (int i = 0; i < kInputs / 2; ++i)
      weights[i] = matrix.Quad<kBits, kCoding>(run, first + i / 2, lane) >> i % 2 * 8 & 0x00FF00FFu;
  }
  template <int kWords>
  INLINE Ints Dot(Ints sum, const Row& row, int first) const {
    return DotShorts<kWords>(sum, weights + first, row.words + first);
  }
  INLINE Floats Added(Floats so_far, const Row& row) const {
    return row.Added(so_far, Dot<sizeof row.words / 4>(row.Start(), row, 0), line);
  }
};

// Any codes meet inputs that are not rounded.
template <int kCodeBits, Coding kCoding = kInteger>
struct Exact {
  static constexpr int kBits = kCodeBits, kInputs = 8, kRowsAtOnce = 1;
  static constexpr bool kIsPlain = false;
  struct Row {
    float inputs[8];
    void Set(const float* x, int32_t) { std::copy_n(x, 8, inputs); }
  };
  Floats weights[8];
  Line line;

  INLINE void Unpack(const QuantisedMatrix& matrix, Run run, int first, int lane) {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      Words quad = matrix.Quad<kBits, kCoding>(run, first + i / 4, lane);
      if constexpr (kCoding == kMinifloat && kBits == 8)
        weights[i] = FromMinifloats<4>(quad << (24 - i % 4 * 8) & 0xFF000000u) * line.scale;
      else
        weights[i] = Fma(ToFloats((Ints)(quad >> i % 4 * 8 & 0xFF)), line.scale, -line.offset);
    }
  }
  INLINE Floats Added(Floats so_far, const Row& row) const {
    Floats sum = weights[0] * row.inputs[0];
    UNROLL
    for (int i = 1; i < 8; ++i) sum = Fma(weights[i], row.inputs[i], sum);
    return so_far + sum;
  }
};

// `Added` for kRows rows and kCount parts, whose dot products take turns, from `vector` on.
template <int kRows, int kCount, typename Part>
INLINE void AddProducts(const Part* parts, const typename Part::Row* rows,
                        Floats (*sums)[kVectors], int vector) {
  constexpr int kWords = sizeof rows->words / 4;
  Ints dots[kRows][kCount];
  UNROLL
  for (int r = 0; r < kRows; ++r) UNROLL
  for (int v = 0; v < kCount; ++v) dots[r][v] = rows[r].Start();
  UNROLL
  for (int word = 0; word < kWords; ++word) UNROLL
  for (int r = 0; r < kRows; ++r) UNROLL
  for (int v = 0; v < kCount; ++v)
    dots[r][v] = parts[v].template Dot<1>(dots[r][v], rows[r], word);
  UNROLL
  for (int r = 0; r < kRows; ++r) UNROLL
  for (int v = 0; v < kCount; ++v)
    sums[r][vector + v] = rows[r].Added(sums[r][vector + v], dots[r][v], parts[v].line);
}

// Multiply `count` rows of inputs, [parts, rows], by one panel. A lone row sums in registers.
template <typename Part, bool kIsOneRow>
void MultiplyPanel(const QuantisedMatrix& matrix, const uint32_t* panel,
                   const typename Part::Row* __restrict inputs, int64_t rows, int count,
                   Floats (*__restrict sums)[kVectors]) {
  constexpr int kParts = kRun / Part::kInputs, kRows = Part::kRowsAtOnce;
  constexpr int kAtOnce = kLanes == 8 && sizeof(Part::weights) <= 8 * sizeof(Words) ? 1 : 2;
  const int64_t runs = matrix.depth / kRun;
  Floats row_sums[kVectors] = {};
  Line lines[kVectors];
  if (!kIsOneRow) std::memset(sums, 0, count * sizeof *sums);
  for (int64_t run = 0, next_group = 0; run < runs; ++run) {
    matrix.Fetch<Part::kBits, Part::kIsPlain>({panel, run});
    UNROLL
    for (int p = 0; p < kParts; ++p) {
      const int first = p * Part::kInputs;
      if (first % (kRun / 2) == 0 && run * kRun + first == next_group)
        matrix.LinesAt<Part::kIsPlain>(panel, next_group, lines), next_group += matrix.group;
      const typename Part::Row* row = inputs + (run * kParts + p) * rows;
      auto unpacked = [&](int v) __attribute__((always_inline)) {
        Part part;
        part.line = lines[v];
        part.Unpack(matrix, {panel, run}, first / 4, v * kLanes);
        return part;
      };
      if constexpr (kIsOneRow) {
        UNROLL
        for (int v = 0; v < kVectors; ++v) row_sums[v] = unpacked(v).Added(row_sums[v], *row);
        continue;
      }
      for (int vector = 0; vector < kVectors; vector += kAtOnce) {
        Part parts[kAtOnce];
        UNROLL
        for (int v = 0; v < kAtOnce; ++v) parts[v] = unpacked(vector + v);
        int r = 0;
        if constexpr (kRows > 1)
          for (; r + kRows <= count; r += kRows)
            AddProducts<kRows, kAtOnce>(parts, row + r, sums + r, vector);
        for (; r < count; ++r) UNROLL
        for (int v = 0; v < kAtOnce; ++v)
          sums[r][vector + v] = parts[v].Added(sums[r][vector + v], row[r]);
      }
    }
  }
  if (kIsOneRow) UNROLL
  for (int v = 0; v < kVectors; ++v) sums[0][v] = row_sums[v];
}

// The whole product, with the weights unpacked as `Part`: Bytes, Shorts or Exact.
template <typename Part>
void MultiplyAs(Product product, const QuantisedMatrix& matrix) {
  constexpr int kRoundedAtOnce = 8;  // rows; fewer are not worth another thread
  product.DropPadding();
  const int64_t rows = product.rows, depth = product.depth, parts = depth / Part::kInputs;
  thread_local std::vector<typename Part::Row> scratch;
  if (scratch.size() < size_t(parts * rows)) scratch.resize(parts * rows);
  auto* inputs = scratch.data();
  workers->Run((rows + kRoundedAtOnce - 1) / kRoundedAtOnce, [&](int64_t task) {
    int64_t begin = task * kRoundedAtOnce, end = std::min(begin + kRoundedAtOnce, rows);
    for (int64_t p = 0; p < parts; ++p)
      for (int64_t r = begin; r < end; ++r)
        inputs[p * rows + r].Set(product.x + r * depth + p * Part::kInputs, matrix.usual_zero);
  });
  product.ForEachPanel([&](int64_t begin, int64_t end, int64_t column, int64_t panel, int64_t) {
    Floats sums[kBlockRows][kVectors];
    auto multiply = end - begin == 1 ? MultiplyPanel<Part, true> : MultiplyPanel<Part, false>;
    multiply(matrix, matrix.Panel(panel), inputs + begin, rows, end - begin, sums);
    for (int64_t r = begin; r < end; ++r)
      for (int64_t v = 0, at = column; v < kVectors && at < product.width; ++v, at += kLanes)
        PutSome(product.out + r * product.width + at, product.width - at, sums[r - begin][v]);
  });
}

typedef void (*QuantisedKernel)(Product, const QuantisedMatrix&);

template <int kBits>
QuantisedKernel KernelFor(const QuantisedMatrix& matrix, bool is_exact) {
  if (is_exact) return MultiplyAs<Exact<kBits>>;
  if constexpr (kBits == 8) {
    if (matrix.group < kRun) return MultiplyAs<Shorts<8, 16>>;
    return matrix.IsPlain() ? MultiplyAs<Shorts<8, 32, true>> : MultiplyAs<Shorts<8, 32>>;
  } else {
    if (matrix.group < kRun) return MultiplyAs<Bytes<kBits, 16>>;
    // Plain codes of 5 or 6 bits are too rare to repay the time that their kernels take to build.
    return matrix.IsPlain() ? MultiplyAs<Bytes<kBits, 32, kBits == 4>>
                            : MultiplyAs<Bytes<kBits, 32>>;
  }
}

QuantisedKernel KernelFor(const QuantisedMatrix& matrix, int bits, Coding coding, bool is_exact) {
  if (coding == kMinifloat && bits == 8) return MultiplyAs<Exact<8, kMinifloat>>;
  if (coding == kMinifloat && !is_exact && matrix.group < kRun)
    return MultiplyAs<Bytes<4, 16, false, kMinifloat>>;
  if (coding == kMinifloat)
    return is_exact ? MultiplyAs<Exact<4, kMinifloat>> : MultiplyAs<Bytes<4, 32, false, kMinifloat>>;
  if (coding == kLevel)
    return is_exact ? MultiplyAs<Exact<4, kLevel>> : MultiplyAs<Shorts<4, 32, false, kLevel>>;
  if (bits == 4) return KernelFor<4>(matrix, is_exact);
  if (bits == 5) return KernelFor<5>(matrix, is_exact);
  return bits == 6 ? KernelFor<6>(matrix, is_exact) : KernelFor<8>(matrix, is_exact);
}

}  // namespace
