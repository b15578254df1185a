// The native CPU kernels, as XLA calls them. The Python modules here give each its arguments.

#include <array>

#include "attention.h"
#include "delta.h"
#include "low_rank.h"
#include "matmul.h"
#include "pool.h"
#include "rowwise.h"
#include "sampling.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// An argument or a result. It converts to a pointer of any type, which is null if it is empty.
struct Buffer {
  ffi::AnyBuffer buffer;

  int64_t operator[](int axis) const { return buffer.dimensions()[axis]; }
  int64_t Size() const { return buffer.element_count(); }
  template <typename Item>
  operator Item*() const {
    return Size() ? (Item*)buffer.untyped_data() : nullptr;
  }

  // Calls use(a pointer to unsigned integers as wide as the items).
  template <typename Use>
  void AsBits(Use use) const {
    const size_t bytes = ffi::ByteWidth(buffer.element_type());
    bytes == 4 ? use((uint32_t*)*this) : bytes == 2 ? use((uint16_t*)*this) : use((uint8_t*)*this);
  }
};

// All kernels share this signature, because each new one costs XLA's templates time to compile.
struct Call {
  ffi::RemainingArgs args;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  // The arguments, and then the results.
  template <size_t kCount>
  std::array<Buffer, kCount> Buffers() const {
    return Gather(std::make_index_sequence<kCount>());
  }
  template <size_t... kIndex>
  std::array<Buffer, sizeof...(kIndex)> Gather(std::index_sequence<kIndex...>) const {
    return {At(kIndex)...};
  }
  Buffer At(size_t index) const {
    if (index < args.size()) return {*args.get<ffi::AnyBuffer>(index)};
    return {**results.get<ffi::AnyBuffer>(index - args.size())};
  }
  float Number(const char* name) const { return *attributes.get<float>(name); }
};

#define KERNEL(name)                                                                           \
  void Run_##name(const Call& call);                                                           \
  ffi::Error Call_##name(ffi::RemainingArgs args, ffi::RemainingRets results,                  \
                         ffi::Dictionary attributes) {                                         \
    return Run_##name({args, results, attributes}), ffi::Error::Success();                     \
  }                                                                                            \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_##name, Call_##name,                                  \
                                ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());     \
  void Run_##name(const Call& call)

DeltaTokens TokensOf(const Call& call) {
  const auto [queries, keys, values, log_decay, strength] = call.Buffers<5>();
  return {queries, keys, values, log_decay, strength, keys[1], values[2], keys[2], values[3]};
}

void Clear(const Buffer& floats) { std::fill_n((float*)floats, floats.Size(), 0.0f); }

}  // namespace

extern "C" void* jaxserve_start_threads(int count) {
  if (!workers) (workers = new Workers)->Start(count);
  return workers;
}

KERNEL(matmul) {
  const auto [x, sizes, panels, out] = call.Buffers<4>();
  const Product product{x, out, x[0], x[1], out[1], sizes, sizes[0]};
  if (panels.buffer.element_type() == ffi::F32)
    Multiply<float>(product, panels);
  else if (panels.buffer.element_type() == ffi::U32)
    Multiply<Couple>(product, panels);
  else
    Multiply<uint16_t>(product, panels);
}

// The result is the same buffer as the first argument.
KERNEL(add_low_rank) {
  const auto [_, x, adapter, down, up, ranks, runs, out] = call.Buffers<8>();
  LowRank{out, x, adapter, down, up, ranks, runs, down[1], down[2], down[3], up[2], runs[0]}.Run(
      x[0], down[0]);
}

KERNEL(paged_attention) {
  const auto [queries, pool, start, length, context, table, mask, first_seen, num_ahead, sinks, bias,
              out] = call.Buffers<12>();
  const int64_t item_bytes = ffi::ByteWidth(pool.buffer.element_type());
  Attend({queries, pool, start, length, context, table, mask, first_seen, num_ahead, sinks, bias,
          out, item_bytes, pool[1], queries[1] / pool[1], pool[4], pool[2], table[1], mask[1],
          bias.Size() / queries[1], pool[0]},
         length[0], queries[0]);
}

// The result is the same buffer as the first argument.
KERNEL(store_tokens) {
  const Buffer keys = call.At(1), values = call.At(2), write_at = call.At(3), pool = call.At(4);
  pool.AsBits([&](auto* items) {
    Store(keys, values, write_at, write_at[0], items, pool[1], pool[2] * pool[3], pool[4]);
  });
}

// Norm and turn the queries of qkv, [T, J, parts, D], and its keys and values if they are wanted.
KERNEL(split_heads) {
  const Buffer qkv = call.At(0), cos = call.At(4), sin = call.At(5), gain = call.At(6);
  const Buffer queries = call.At(7), keys = call.At(8), values = call.At(9);
  const float *query_norm = call.At(1), *key_norm = call.At(2), *value_norm = call.At(3);
  const int64_t heads = qkv[1], parts = qkv[2], size = qkv[3], group = queries[1] / heads;
  const int64_t pairs = cos[1];
  const float eps = call.Number("eps"), *gains = gain, *all = qkv, *cosines = cos, *sines = sin;
  float *to_queries = queries, *to_keys = keys, *to_values = values;
  ForEachRow(qkv[0], heads * parts * size, [&](int64_t token) {
    const float *c = cosines + token * pairs, *s = sines + token * pairs;
    for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
      const float* x = all + head * parts * size;
      for (int64_t i = 0; i < group; ++i, x += size)
        RotateHead(x, query_norm, size, eps, c, s, pairs, gains ? gains[token] : 1,
                   to_queries + (head * group + i) * size);
      if (!to_keys) continue;
      RotateHead(x, key_norm, size, eps, c, s, pairs, 1, to_keys + head * size);
      RotateHead(x + size, value_norm, size, eps, c, s, 0, 1, to_values + head * size);
    }
  });
}

KERNEL(add_norm) {
  const float *residual = call.At(0), *update = call.At(1), *scale = call.At(2);
  float *total = call.At(3), *out = call.At(4);
  const int64_t width = call.At(0)[1];
  const float eps = call.Number("eps");
  ForEachRow(call.At(0)[0], width, [&](int64_t row) {
    for (int64_t i = row * width, end = i + width; i < end; i += kLanes)
      PutSome(total + i, end - i, LoadSome(residual + i, end - i) + LoadSome(update + i, end - i));
    RmsNorm(total + row * width, scale, width, eps, out + row * width);
  });
}

// LayerNorm if there is a bias, and otherwise RMSNorm.
KERNEL(norm) {
  const float *x = call.At(0), *scale = call.At(1), *bias = call.At(2), eps = call.Number("eps");
  float* out = call.At(3);
  const int64_t width = call.At(0)[1];
  ForEachRow(call.At(0)[0], width, [&](int64_t row) {
    bias ? LayerNorm(x + row * width, scale, bias, width, eps, out + row * width)
         : RmsNorm(x + row * width, scale, width, eps, out + row * width);
  });
}

// x: [T, 1 or 2, width]. A second part stands for `times`.
KERNEL(activate) {
  const float *x = call.At(0), *times = call.At(1);
  float* out = call.At(2);
  const int64_t parts = call.At(0)[1], width = call.At(0)[2];
  const float alpha = call.Number("alpha"), limit = call.Number("limit");
  const auto function = Function(int(call.Number("function")));
  ForEachRow(call.At(0)[0], 2 * width, [&](int64_t row) {
    const float* gate = x + row * parts * width;
    const float* up = parts == 2 ? gate + width : times ? times + row * width : nullptr;
    Activate(function, gate, up, width, alpha, limit, out + row * width);
  });
}

KERNEL(softmax) {
  const float* x = call.At(0);
  float* out = call.At(1);
  const int64_t width = call.At(0)[1];
  const bool is_log = call.Number("log");
  ForEachRow(call.At(0)[0], width,
             [&](int64_t row) { Softmax(x + row * width, width, is_log, out + row * width); });
}

// items: [T, count, width]. The weights are [T, count], or [count, width] if they are `shared`.
KERNEL(weighted_sum) {
  const float *items = call.At(0), *weights = call.At(1);
  float* out = call.At(2);
  const int64_t count = call.At(0)[1], width = call.At(0)[2];
  const bool is_shared = call.Number("shared");
  ForEachRow(call.At(0)[0], count * width, [&](int64_t row) {
    WeightedSum(items + row * count * width, is_shared ? weights : weights + row * count, count,
                width, is_shared, out + row * width);
  });
}

// The second result is the same buffer as the states.
KERNEL(delta_spans) {
  const Buffer spans = call.At(5), out = call.At(7), states = call.At(8);
  Clear(out);
  RunSpans(TokensOf(call), spans, spans[0], states, states[0], out);
}

KERNEL(delta_tree) {
  const Buffer sees = call.At(5), state = call.At(6), out = call.At(7), corrections = call.At(8);
  Clear(out), Clear(corrections);
  RunTree(TokensOf(call), sees, sees[0], state, out, corrections);
}

KERNEL(delta_fold) {
  const int32_t* count = call.At(5);
  FoldUpdates(TokensOf(call), std::min<int64_t>(*count, call.At(1)[0]), call.At(6), call.At(7));
}

// Each row's best token and its value. Rows with a key are drawn with its noise.
KERNEL(best_token) {
  const float* x = call.At(0);
  const uint32_t* keys = call.At(1);
  const bool* is_noisy = call.At(2);
  Best* out = call.At(3);
  const int64_t width = call.At(0)[1];
  ForEachRow(call.At(0)[0], width, [&](int64_t row) {
    out[row] = is_noisy && is_noisy[row] ? NoisyArgmax(x + row * width, width, keys + 2 * row)
                                         : Argmax(x + row * width, width);
  });
}

// The result is the same buffer as the last argument, and keeps its values for unwanted rows.
KERNEL(find_cutoff) {
  const float *x = call.At(0), *target = call.At(1);
  const bool *is_wanted = call.At(2), by_mass = call.Number("by_mass");
  int32_t* out = call.At(4);
  const int64_t width = call.At(0)[1];
  ForEachRow(call.At(0)[0], width, [&](int64_t row) {
    if (is_wanted[row]) out[row] = FindCutoff(x + row * width, width, target[row], by_mass);
  });
}
