// The quantised matmul, as XLA calls it. It is a separate library, so float models skip its build.

#include "quantised_matmul.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

Factor::Type FactorType(ffi::DataType type) {
  if (type == ffi::F16) return Factor::kHalf;
  if (type == ffi::BF16) return Factor::kBrain;
  return type == ffi::F32 ? Factor::kFloat : type == ffi::S8 ? Factor::kSigned : Factor::kUnsigned;
}

// `arrays` are the codes, any high bits, and then a factor for each set bit of `present`.
ffi::Error QuantisedMatmul(ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::S32> sizes,
                           ffi::RemainingArgs arrays, ffi::ResultBufferR2<ffi::F32> out,
                           int32_t present, int32_t bits, int32_t usual_zero, int32_t coding,
                           bool is_exact) {
  int64_t depth = x.dimensions()[1], taken = 0;
  auto take = [&] { return *arrays.get<ffi::AnyBuffer>(taken++); };
  auto words = [&] { return (const uint32_t*)take().untyped_data(); };
  auto factor = [&](int bit) {
    if (!(present >> bit & 1)) return Factor(nullptr, Factor::kFloat, 0, depth);
    ffi::AnyBuffer buffer = take();
    int64_t entries = buffer.dimensions()[buffer.dimensions().size() - 2];
    return Factor(buffer.untyped_data(), FactorType(buffer.element_type()), entries, depth);
  };
  if (coding != kInteger && bits == 4) usual_zero = coding == kLevel ? kIq4Zero : kFp4Zero;
  const QuantisedMatrix matrix{words(),   bits % 4 ? words() : nullptr,
                               factor(0), factor(1),
                               factor(2), factor(3),
                               factor(4), float(usual_zero),
                               depth};
  const Product product{x.typed_data(),       out->typed_data(),  x.dimensions()[0],    depth,
                        out->dimensions()[1], sizes.typed_data(), sizes.dimensions()[0]};
  KernelFor(bits, Coding(coding), matrix.group, is_exact)(product, matrix);
  return ffi::Error::Success();
}

}  // namespace

extern "C" void jaxserve_share_threads(void* started) { workers = (Workers*)started; }
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_quantised_matmul, QuantisedMatmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<int32_t>("present")
                                  .Attr<int32_t>("bits")
                                  .Attr<int32_t>("usual_zero")
                                  .Attr<int32_t>("coding")
                                  .Attr<bool>("is_exact"));
