// The quantised matmul, as XLA calls it. It is a separate library, so float models skip its build.

#include "quantised_matmul.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// `form` has the bits, the Coding, the usual zero, whether inputs stay exact, where the high bits
// and the codes start, and then three numbers for each Factor.
ffi::Error QuantisedMatmul(ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::S32> sizes,
                           ffi::Buffer<ffi::U32> words, ffi::ResultBufferR2<ffi::F32> out,
                           ffi::Span<const int32_t> form) {
  const int64_t depth = x.dimensions()[1], bits = form[0];
  const Coding coding = Coding(form[1]);
  const int32_t zero = coding == kInteger || bits != 4 ? form[2]
                       : coding == kLevel              ? kIq4Zero
                                                       : kFp4Zero;
  auto factor = [&](int index) { return Factor(form.begin() + 6 + 3 * index, depth); };
  const int64_t num_words = words.dimensions()[words.dimensions().size() - 2];
  const QuantisedMatrix matrix{
      words.typed_data(), num_words, form[4],   form[5], factor(0), factor(1),
      factor(2),          factor(3), factor(4), zero,    depth};
  const Product product{x.typed_data(),       out->typed_data(),  x.dimensions()[0],    depth,
                        out->dimensions()[1], sizes.typed_data(), sizes.dimensions()[0]};
  KernelFor(matrix, bits, coding, form[3])(product, matrix);
  return ffi::Error::Success();
}

}  // namespace

extern "C" void jaxserve_share_threads(void* started) { workers = (Workers*)started; }
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_quantised_matmul, QuantisedMatmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("form"));
