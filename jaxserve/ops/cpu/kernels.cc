// The native CPU kernels, as XLA calls them.

#include "attention.h"
#include "low_rank.h"
#include "matmul.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Rows = ffi::BufferR1<ffi::S32>;

ffi::Error Matmul(ffi::BufferR2<ffi::F32> x, Rows sizes, ffi::AnyBuffer panels,
                  ffi::ResultBufferR2<ffi::F32> out) {
  auto run = [&](auto* weights) { Multiply(Product::Of(x, *out, sizes), weights); };
  if (panels.element_type() == ffi::F32)
    run((const float*)panels.untyped_data());
  else if (panels.element_type() == ffi::U32)
    run((const Couple*)panels.untyped_data());
  else
    run((const uint16_t*)panels.untyped_data());
  return ffi::Error::Success();
}

// The caller has already scaled the queries.
ffi::Error PagedAttention(ffi::BufferR3<ffi::F32> queries, ffi::AnyBuffer pool, Rows query_start,
                          Rows query_len, Rows context_len, ffi::BufferR2<ffi::S32> page_table,
                          ffi::BufferR2<ffi::PRED> tail_mask, Rows first_seen,
                          ffi::BufferR1<ffi::F32> sinks, bool is_causal,
                          ffi::ResultBufferR3<ffi::F32> out) {
  auto shape = pool.dimensions();
  if (shape[3] != kPage || shape[4] > kMaxHeadSize || shape[4] % 16)
    return ffi::Error::InvalidArgument(
        "the pool's pages or heads have a size that is not supported");
  const Attention all{queries.typed_data(),
                      (const char*)pool.untyped_data(),
                      query_start.typed_data(),
                      query_len.typed_data(),
                      context_len.typed_data(),
                      page_table.typed_data(),
                      tail_mask.typed_data(),
                      first_seen.element_count() ? first_seen.typed_data() : nullptr,
                      sinks.element_count() ? sinks.typed_data() : nullptr,
                      out->typed_data(),
                      int64_t(ffi::ByteWidth(pool.element_type())),
                      shape[1],
                      queries.dimensions()[1] / shape[1],
                      shape[4],
                      shape[2],
                      page_table.dimensions()[1],
                      tail_mask.dimensions()[1],
                      is_causal};
  std::fill_n(all.out, out->element_count(), 0.0f);
  all.Run(query_len.element_count());
  return ffi::Error::Success();
}

// The result is the same buffer as the first argument.
ffi::Error StoreTokens(ffi::AnyBuffer, ffi::BufferR3<ffi::F32> keys, ffi::BufferR3<ffi::F32> values,
                       Rows write_at, ffi::Result<ffi::AnyBuffer> pool) {
  auto shape = pool->dimensions();
  auto run = [&](auto* items) {
    Store(keys.typed_data(), values.typed_data(), write_at.typed_data(), write_at.element_count(),
          items, shape[1], shape[2] * shape[3], shape[4]);
  };
  if (pool->element_type() == ffi::F32)
    run((uint32_t*)pool->untyped_data());
  else if (pool->element_type() == ffi::BF16)
    run((uint16_t*)pool->untyped_data());
  else
    run((uint8_t*)pool->untyped_data());
  return ffi::Error::Success();
}

// The result is the same buffer as the first argument.
ffi::Error AddLowRank(ffi::AnyBuffer, ffi::BufferR2<ffi::F32> x, Rows adapter,
                      ffi::BufferR4<ffi::F32> down, ffi::BufferR3<ffi::F32> up,
                      ffi::BufferR2<ffi::S32> ranks, ffi::BufferR2<ffi::S32> runs,
                      ffi::ResultBufferR2<ffi::F32> out) {
  auto shape = down.dimensions();
  const LowRank all{out->typed_data(), x.typed_data(),     adapter.typed_data(),
                    down.typed_data(), up.typed_data(),    ranks.typed_data(),
                    runs.typed_data(), shape[1],           shape[2],
                    shape[3],          up.dimensions()[2], runs.dimensions()[0]};
  all.Run(x.dimensions()[0], shape[0]);
  return ffi::Error::Success();
}

}  // namespace

extern "C" void* jaxserve_start_threads(int count) {
  if (!workers) (workers = new Workers)->Start(count);
  return workers;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_matmul, Matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<Rows>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_store_tokens, StoreTokens,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<Rows>()
                                  .Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_paged_attention, PagedAttention,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::PRED>>()
                                  .Arg<Rows>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Attr<bool>("is_causal")
                                  .Ret<ffi::BufferR3<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_add_low_rank, AddLowRank,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<Rows>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());
