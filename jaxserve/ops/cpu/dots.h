// Integer dot products, in the best instructions that the CPU has.
//
// Each lane belongs to one output. It holds four unsigned bytes or two shorts of weights, which
// meet a word of as many signed inputs. Every form gives the same sums.
#pragma once

#include "vectors.h"

namespace {

#if defined(__AVX512BW__)
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
typedef __m512i Register;
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
typedef __m256i Register;
#endif

#if defined(__AVX512VNNI__) && defined(X86)
#define VNNI(name, ...) _mm512_##name##_epi32(__VA_ARGS__)
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define VNNI(name, ...) _mm256_##name##_avx_epi32(__VA_ARGS__)
#endif

// VNNI adds to its last result four cycles later, so several rows must take turns to keep it busy.
#if defined(VNNI)
constexpr int kRowsAbreast = 4;
#else
constexpr int kRowsAbreast = 1;
#endif

// Copy a word to every lane. It is loaded as a float, which some CPUs broadcast in the load itself.
INLINE Words Spread(const int32_t* word) {
#if defined(__AVX__) && !defined(__AVX512F__)
  return (Words)_mm256_broadcast_ss((const float*)word);
#else
  return Words{} + *word;
#endif
}

template <typename Input, int kCount>
INLINE Ints PortableDot(const Words* weights, const int32_t* inputs) {
  constexpr int kBits = 8 * sizeof(Input);
  Ints sum = {};
  for (int i = 0; i < kCount; ++i) UNROLL
  for (int at = 0; at < 32; at += kBits)
    sum += (Ints)(weights[i] >> at & ((1 << kBits) - 1)) * (int32_t)Input(inputs[i] >> at);
  return sum;
}

// `sum` plus the dot product of weights of kBits, at most 6, and inputs from -127 to 127.
template <int kBits, int kCount>
INLINE Ints DotBytes(Ints sum, const Words* weights, const int32_t* inputs) {
#if defined(VNNI)
  UNROLL
  for (int i = 0; i < kCount; ++i)
    sum = (Ints)VNNI(dpbusd, (Register)sum, (Register)weights[i], (Register)Spread(inputs + i));
#elif defined(X86)
  constexpr int kFit = 128 >> kBits;  // pairs of products that a short can add up
  Register pairs;
  UNROLL
  for (int i = 0; i < kCount; ++i) {
    Register products = X86(maddubs_epi16, (Register)weights[i], (Register)Spread(inputs + i));
    pairs = i % kFit ? X86(add_epi16, pairs, products) : products;
    if ((i + 1) % kFit == 0 || i + 1 == kCount)
      sum += (Ints)X86(madd_epi16, pairs, X86(set1_epi16, 1));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  UNROLL
  for (int i = 0; i < kCount; ++i)
    sum = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights[i], (int8x16_t)Spread(inputs + i));
#else
  sum += PortableDot<int8_t, kCount>(weights, inputs);
#endif
  return sum;
}

// `sum` plus the dot product of weights of 8 bits and inputs of 16.
template <int kCount>
INLINE Ints DotShorts(Ints sum, const Words* weights, const int32_t* inputs) {
#if defined(VNNI)
  UNROLL
  for (int i = 0; i < kCount; ++i)
    sum = (Ints)VNNI(dpwssd, (Register)sum, (Register)weights[i], (Register)Spread(inputs + i));
#elif defined(X86)
  UNROLL
  for (int i = 0; i < kCount; ++i)
    sum += (Ints)X86(madd_epi16, (Register)weights[i], (Register)Spread(inputs + i));
#elif defined(__aarch64__)
  int32x4_t low = {}, high = {};
  UNROLL
  for (int i = 0; i < kCount; ++i) {
    int16x8_t shorts = (int16x8_t)weights[i], spread = (int16x8_t)Spread(inputs + i);
    low = vmlal_s16(low, vget_low_s16(shorts), vget_low_s16(spread));
    high = vmlal_high_s16(high, shorts, spread);
  }
  sum += (Ints)vpaddq_s32(low, high);
#else
  sum += PortableDot<int16_t, kCount>(weights, inputs);
#endif
  return sum;
}

}  // namespace
