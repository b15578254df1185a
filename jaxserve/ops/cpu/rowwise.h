// Norms, activations, RoPE, softmax and weighted sums. Each works on one token's values alone, in
// an order that only their number decides.
#pragma once

#include <cmath>

#include "vectors.h"
#include "workers.h"

namespace {

// Sum term(first, count), a vector of up to `count` terms, over a row. Runs of vectors are added in
// double precision, so that a vocabulary's small probabilities are not lost beside a large one.
template <typename Term>
INLINE float SumRow(int64_t width, Term term) {
  constexpr int kRun = 16 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    Floats sum = {};
    for (int64_t i = first; i < std::min(first + kRun, width); i += kLanes)
      sum += term(i, width - i);
    total += SumLanes(sum);
  }
  return total;
}

// RMSNorm. `out` may be `x`.
void RmsNorm(const float* x, const float* scale, int64_t width, float eps, float* out) {
  const float squares = SumRow(width, [&](int64_t i, int64_t count) {
    const Floats values = LoadSome(x + i, count);
    return values * values;
  });
  const float gain = 1 / std::sqrt(double(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes)
    PutSome(out + i, width - i, LoadSome(x + i, width - i) * gain * LoadSome(scale + i, width - i));
}

void LayerNorm(const float* x, const float* scale, const float* bias, int64_t width, float eps,
               float* out) {
  const float mean =
      SumRow(width, [&](int64_t i, int64_t n) { return LoadSome(x + i, n); }) / width;
  for (int64_t i = 0; i < width; i += kLanes)
    PutSome(out + i, width - i, LoadSome(x + i, width - i) - mean);
  RmsNorm(out, scale, width, eps, out);
  for (int64_t i = 0; i < width; i += kLanes)
    PutSome(out + i, width - i, LoadSome(out + i, width - i) + LoadSome(bias + i, width - i));
}

void Softmax(const float* x, int64_t width, bool is_log, float* out) {
  Floats best = Splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes)
    best = Max(LoadSome(x + i, width - i, -kInfinity), best);
  const float top = MaxLanes(best);
  auto shifted = [&](int64_t i) { return LoadSome(x + i, width - i, -kInfinity) - top; };
  const float total = SumRow(width, [&](int64_t i, int64_t) { return Exp(shifted(i)); });
  const float log_total = std::log(total);
  for (int64_t i = 0; i < width; i += kLanes)
    PutSome(out + i, width - i, is_log ? shifted(i) - log_total : Exp(shifted(i)) / total);
}

// Norm one head if it has a `scale`, turn its first `pairs` pairs, and multiply it by `gain`.
void RotateHead(const float* x, const float* scale, int64_t size, float eps, const float* cos,
              const float* sin, int64_t pairs, float gain, float* out) {
  if (scale) RmsNorm(x, scale, size, eps, out), x = out;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t count = pairs - i;
    const Floats first = LoadSome(x + i, count), second = LoadSome(x + pairs + i, count);
    const Floats c = LoadSome(cos + i, count), s = LoadSome(sin + i, count);
    PutSome(out + i, count, (first * c - second * s) * gain);
    PutSome(out + pairs + i, count, (second * c + first * s) * gain);
  }
  for (int64_t i = 2 * pairs; i < size; i += kLanes)
    PutSome(out + i, size - i, LoadSome(x + i, size - i) * gain);
}

// The sum of `count` rows of items, each times one weight or a row of them, first to last.
void WeightedSum(const float* items, const float* weights, int64_t count, int64_t width,
                 bool has_row_of_weights, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats sum = {};
    for (int64_t k = 0; k < count; ++k) {
      const Floats weight =
          has_row_of_weights ? LoadSome(weights + k * width + i, width - i) : Splat(weights[k]);
      sum = Fma(LoadSome(items + k * width + i, width - i), weight, sum);
    }
    PutSome(out + i, width - i, sum);
  }
}

INLINE Floats Abs(Floats x) { return (Floats)((Words)x << 1 >> 1); }

INLINE Floats Sigmoid(Floats x) {
  const Floats small = Exp(-Abs(x));
  return (x < 0 ? small : Splat(1)) / (1 + small);
}

INLINE Floats Tanh(Floats x) {
  Floats series = Splat(-1382.0f / 155925);
  UNROLL
  for (float term : {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f})
    series = Fma(series, x * x, term);
  const Floats small = Exp(-2 * Abs(x)), size = (1 - small) / (1 + small);
  return Abs(x) < 0.3f ? x * series : x < 0 ? -size : size;
}

// The normal distribution's CDF, within 1e-7: Abramowitz and Stegun's formula 7.1.26.
INLINE Floats NormalCdf(Floats x) {
  const Floats t = 1 / Fma(Abs(x), Splat(0.3275911f * 0.70710678f), 1.0f);
  Floats series = Splat(1.061405429f);
  UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = Fma(series, t, term);
  const Floats tail = 0.5f * series * t * Exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

// In the order of FUNCTIONS in rowwise.py.
enum Function {
  kSilu, kGelu, kErfGelu, kSigmoid, kTanh, kSoftplus, kExp, kLog1p, kCos, kSin, kClamped
};

// out = function(x), times `up` unless that is null. `alpha` and `limit` are the clamped SwiGLU's.
void Activate(Function function, const float* x, const float* up, int64_t width, float alpha,
              float limit, float* out) {
  auto map = [&](auto apply) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats times = up ? LoadSome(up + i, width - i) : Splat(1);
      PutSome(out + i, width - i, apply(LoadSome(x + i, width - i), times));
    }
  };
  auto map_scalars = [&](float (*apply)(float)) {  // for what a step needs few values of
    for (int64_t i = 0; i < width; ++i) out[i] = apply(x[i]) * (up ? up[i] : 1);
  };
  switch (function) {
    case kSilu:
      return map([](Floats x, Floats up) { return x * Sigmoid(x) * up; });
    case kGelu:  // the tanh form, since 1 + tanh(y) is 2 sigmoid(2 y)
      return map([](Floats x, Floats up) {
        return x * Sigmoid(x * Fma(x * x, Splat(1.59576912f * 0.044715f), 1.59576912f)) * up;
      });
    case kErfGelu:
      return map([](Floats x, Floats up) { return x * NormalCdf(x) * up; });
    case kSigmoid:
      return map([](Floats x, Floats up) { return Sigmoid(x) * up; });
    case kTanh:
      return map([](Floats x, Floats up) { return Tanh(x) * up; });
    case kClamped:
      return map([&](Floats x, Floats up) {
        x = x > limit ? Splat(limit) : x;
        up = up > limit ? Splat(limit) : up < -limit ? Splat(-limit) : up;
        return (up + 1) * x * Sigmoid(alpha * x);
      });
    case kSoftplus:
      return map_scalars(
          [](float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); });
    case kExp:
      return map_scalars(std::exp);
    case kLog1p:
      return map_scalars(std::log1p);
    case kCos:
      return map_scalars(std::cos);
    case kSin:
      return map_scalars(std::sin);
  }
}

}  // namespace
