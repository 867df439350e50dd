// The one custom call through which XLA reaches every kernel. calls.py spells its attributes.
#include <cstring>
#include <exception>
#include <string>

#include "library.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using tpullm::Array;
using tpullm::Call;
using tpullm::Dtype;
using tpullm::refuse;
using tpullm::Size;
using tpullm::take_until;

// Takes an attribute's numbers from its front.
template <class T>
class Numbers {
 public:
  explicit Numbers(ffi::Span<const T> all) : next_(all.begin()), end_(all.end()) {}

  const T* take(Size count) {
    if (count < 0 || count > end_ - next_) refuse("the call has too few numbers");
    return (next_ += count) - count;
  }
  T next() { return *take(1); }
  bool empty() const { return next_ == end_; }

 private:
  const T *next_, *end_;
};

// It is also an entry of an address table.
struct Memory {
  char* data;
  Size bytes;

  Memory from(Size offset, Size needed) const {
    if (offset < 0 || needed > bytes - offset) refuse("an array lies outside its memory");
    return {data + offset, bytes - offset};
  }
  template <class T>
  T item(Size index) const {
    T value;
    std::memcpy(&value, from(index * sizeof value, sizeof value).data, sizeof value);
    return value;
  }
};

class Buffers {
 public:
  Buffers(ffi::RemainingArgs inputs, ffi::RemainingRets results) : inputs_(inputs), results_(results) {}

  Array take_array(Numbers<Size>& places) const {
    const Size buffer = places.next(), row_buffer = places.next(), position = places.next();
    Array array{nullptr, Dtype(places.next()), int(places.next())};
    array.shape = places.take(array.rank);
    Size bytes = array.dtype == Dtype::kOther ? 0 : bytes_of(array.dtype);  // no kernel takes such an array
    for (int axis = 0; axis < array.rank; ++axis) bytes *= array.shape[axis];
    const Memory memory = row_buffer < 0 ? memory_of(buffer) : listed(buffer, row_buffer, position);
    array.data = memory.from(row_buffer < 0 ? position : 0, bytes).data;
    return array;
  }

 private:
  ffi::AnyBuffer at(Size number) const {
    const Size num_inputs = inputs_.size();
    if (number < 0 || number >= num_inputs + Size(results_.size())) refuse("the call has no such buffer");
    if (number < num_inputs) return *inputs_.get<ffi::AnyBuffer>(number);
    return **results_.get<ffi::AnyBuffer>(number - num_inputs);
  }

  Memory memory_of(Size number) const {
    const ffi::AnyBuffer buffer = at(number);
    return {static_cast<char*>(buffer.untyped_data()), Size(buffer.size_bytes())};
  }

  Memory listed(Size table, Size row_buffer, Size column) const {
    const auto shape = at(table).dimensions();
    if (shape.size() != 3 || column >= shape[1]) refuse("the address table has no such column");
    return memory_of(table).item<Memory>(memory_of(row_buffer).item<std::int32_t>(0) * shape[1] + column);
  }

  ffi::RemainingArgs inputs_;
  ffi::RemainingRets results_;
};

// Each kernel has three lines of `names`: its own, its arrays' and its settings'.
ffi::Error handle(ffi::RemainingArgs inputs, ffi::RemainingRets results, std::string_view names,
                  ffi::Span<const Size> all_places, ffi::Span<const double> all_values) {
  const Buffers buffers(inputs, results);
  Numbers places(all_places);
  Numbers values(all_values);
  std::string_view kernel;
  try {
    while (!places.empty()) {
      kernel = take_until('\n', names);
      const std::string_view array_names = take_until('\n', names), setting_names = take_until('\n', names);
      const Size num_arrays = places.next(), num_settings = places.next();
      if (num_arrays > Call::kMostArrays) refuse("the call has too many arrays");
      Array arrays[Call::kMostArrays];
      for (Size i = 0; i < num_arrays; ++i) arrays[i] = buffers.take_array(places);
      tpullm::run(kernel, Call(array_names, arrays, num_arrays, setting_names, values.take(num_settings),
                               num_settings));
    }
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
                                   .Attr<std::string_view>("names")
                                   .Attr<ffi::Span<const Size>>("places")
                                   .Attr<ffi::Span<const double>>("values")
                                   .To(handle)
                                   .release();
  return handler->Call(frame);
}

// The checksum of the sources that this was built from.
TPULLM_EXPORT unsigned tpullm_checksum() { return TPULLM_CHECKSUM; }
