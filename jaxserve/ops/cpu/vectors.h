// The widest vectors that the CPU has, in the extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>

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
#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

template <typename Vector>
Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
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

INLINE Floats LoadHalves(const uint16_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(Load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(Load<__m128i>(from));
#else
  return FromMinifloats<5>((Words)LoadWidened(from) << 16);
#endif
}

}  // namespace
