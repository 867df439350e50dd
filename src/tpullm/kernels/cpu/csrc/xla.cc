// The one custom call through which XLA reaches every kernel.
#include <exception>
#include <string>

#include "library.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using tpullm::Array;
using tpullm::Call;
using tpullm::Dtype;

Dtype dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::S32:
      return Dtype::kInt32;
    case ffi::U32:
      return Dtype::kUint32;
    case ffi::U16:
      return Dtype::kUint16;
    case ffi::U8:
      return Dtype::kUint8;
    default:
      return Dtype::kOther;
  }
}

Array array_of(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), dtype_of(buffer.element_type()), int(shape.size()), shape.begin()};
}

ffi::Error handle(ffi::RemainingArgs inputs, ffi::RemainingRets results, std::string_view kernel,
                  std::string_view arrays, std::string_view settings, ffi::Span<const double> values) {
  try {
    Array buffers[Call::kMostArrays];
    if (inputs.size() + results.size() > Call::kMostArrays) tpullm::refuse("the call has too many arrays");
    int count = 0;
    for (size_t i = 0; i < inputs.size(); ++i) buffers[count++] = array_of(*inputs.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < results.size(); ++i) buffers[count++] = array_of(**results.get<ffi::AnyBuffer>(i));
    tpullm::run(kernel, Call(arrays, buffers, count, settings, values.begin(), values.size()));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument("in the native " + std::string(kernel) + " kernel, " + error.what());
  }
}

}  // namespace

TPULLM_EXPORT XLA_FFI_Error* tpullm_xla_call(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<std::string_view>("kernel")
                                   .Attr<std::string_view>("arrays")
                                   .Attr<std::string_view>("settings")
                                   .Attr<ffi::Span<const double>>("values")
                                   .To(handle)
                                   .release();
  return handler->Call(frame);
}

// The checksum of the sources that this was built from.
TPULLM_EXPORT unsigned tpullm_checksum() { return TPULLM_CHECKSUM; }
