// The widest vectors that the CPU has, in the extensions of GCC and Clang.
//
// The kernels are built with -ffp-contract=off, so a product and a sum are fused only where the
// code calls `Fma`. Left to itself, a compiler would fuse them in some loops and not in others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
constexpr float kInfinity = std::numeric_limits<float>::infinity();
#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

template <typename Vector>
Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void Put(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

INLINE Floats Splat(float value) { return value - Floats{}; }

// The first `count` floats, or a whole vector if there are more. Other lanes hold `filler`.
INLINE Floats LoadSome(const float* from, int64_t count, float filler = 0) {
  if (count >= kLanes) return Load<Floats>(from);
  Floats vector = Splat(filler);
  std::memcpy(&vector, from, count * sizeof(float));
  return vector;
}

INLINE void PutSome(float* to, int64_t count, Floats vector) {
  if (count >= kLanes) return Put(to, vector);
  std::memcpy(to, &vector, count * sizeof(float));
}

// a * b + c, with one rounding if the CPU can.
INLINE Floats Fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
INLINE Floats Fma(Floats a, float b, Floats c) { return Fma(a, Splat(b), c); }
INLINE Floats Fma(Floats a, Floats b, float c) { return Fma(a, b, Splat(c)); }

// The larger of each pair. A NaN in `a` loses.
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

// Whether any lane of a comparison is true.
INLINE bool Any(Ints flags) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags);
#elif defined(__AVX__)
  return _mm256_movemask_ps((Floats)flags);
#else
  return flags[0] | flags[1] | flags[2] | flags[3];
#endif
}

INLINE float SumLanes(Floats vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

INLINE float MaxLanes(Floats vector) {
  float best = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) best = std::max(best, vector[lane]);
  return best;
}

// e^x for x <= 0, as 2^n times a series in the remainder. NaN stays NaN.
INLINE Floats Exp(Floats x) {
  constexpr float kRound = 12582912;  // adding 1.5 * 2^23 leaves an integer in the low bits
  Floats shifted = Fma(x, Splat(1.44269504f), kRound), n = shifted - kRound;
  Floats r = Fma(n, 2.12194440e-4f, Fma(n, -0.693359375f, x)), series = Splat(1.0f / 5040);
  UNROLL
  for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f})
    series = Fma(series, r, 1 / factorial);
  return x < -87 ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// Pick lanes from two vectors. Those of `b` count on from those of `a`.
template <int... kFrom>
INLINE Floats Shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Ints{kFrom...});
#endif
}

// In a square of two rows, swap the two blocks of kWidth lanes that lie off the diagonal.
template <int kWidth, size_t... kLane>
INLINE void SwapCorners(Floats& a, Floats& b, std::index_sequence<kLane...>) {
  Floats upper = Shuffle<(kLane & kWidth ? kLanes + kLane - kWidth : kLane)...>(a, b);
  b = Shuffle<(kLane & kWidth ? kLanes + kLane : kLane + kWidth)...>(a, b), a = upper;
}

// Transpose kLanes vectors in place.
template <int kWidth = kLanes / 2>
INLINE void Transpose(Floats* rows) {
  UNROLL
  for (int i = 0; i < kLanes; ++i)
    if (!(i & kWidth))
      SwapCorners<kWidth>(rows[i], rows[i | kWidth], std::make_index_sequence<kLanes>());
  if constexpr (kWidth > 1) Transpose<kWidth / 2>(rows);
}

// kLanes narrow integers, each widened to a lane.
template <typename Item>
INLINE Ints LoadWidened(const Item* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Item) == 2) return (Ints)_mm512_cvtepu16_epi32(Load<__m256i>(from));
  auto bytes = Load<__m128i>(from);
  return (Ints)(Item(-1) < 0 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
  if constexpr (sizeof(Item) == 2) return (Ints)_mm256_cvtepu16_epi32(Load<__m128i>(from));
  auto bytes = _mm_cvtsi64_si128(Load<int64_t>(from));
  return (Ints)(Item(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  typedef Item Narrow __attribute__((vector_size(sizeof(Item) * kLanes)));
  return __builtin_convertvector(Load<Narrow>(from), Ints);
#endif
}

INLINE Floats ToFloats(Ints ints) { return __builtin_convertvector(ints, Floats); }

// Widen finite floats of fewer bits, which lie at the top of each lane. XLA has the CPU flush
// subnormal numbers, so none may arise: a subnormal is read as if it had a leading one, which is
// then taken off.
template <int kExponentBits>
INLINE Floats FromMinifloats(Words top) {
  constexpr uint32_t kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr float kSmallestNormal = 2.0f / (1 << kBias);
  Floats size = (Floats)((top << 1 >> (9 - kExponentBits)) + ((127 - kBias) << 23));
  Floats subnormal = size + size - kSmallestNormal;
  return (Floats)((Words)(subnormal < size ? subnormal : size) | (top & 0x80000000u));
}

// Widen the float16 at the top of each lane.
INLINE Floats FromHalves(Words top) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(top >> 16)));
#elif defined(__AVX2__) && defined(__F16C__)
  const __m256i low = (__m256i)(top >> 16);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
  return FromMinifloats<5>(top & 0xFFFF0000u);
#endif
}

}  // namespace
