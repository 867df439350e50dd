// A call of a kernel: arrays and numbers by name. Nothing here knows XLA, so tests can make calls without it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace tpullm {

using Size = std::int64_t;

constexpr Size divide_up(Size count, Size step) { return (count + step - 1) / step; }
constexpr Size round_up(Size count, Size step) { return divide_up(count, step) * step; }
constexpr Size least(Size a, Size b) { return a < b ? a : b; }
constexpr Size most(Size a, Size b) { return a > b ? a : b; }

enum class Dtype { kFloat32, kBfloat16, kInt32, kUint32, kUint16, kUint8, kOther };

constexpr Size bytes_of(Dtype dtype) {
  return dtype == Dtype::kUint8 ? 1 : dtype == Dtype::kBfloat16 || dtype == Dtype::kUint16 ? 2 : 4;
}

// Row-major and dense. One that was not given has no data.
struct Array {
  void* data = nullptr;
  Dtype dtype = Dtype::kOther;
  int rank = 0;
  const Size* shape = nullptr;

  explicit operator bool() const { return data != nullptr; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Throws std::invalid_argument, which reaches Python as an error. It takes printf's arguments.
[[noreturn]] __attribute__((format(printf, 1, 2))) void refuse(const char* format, ...);

// Returns the text before the first separator, and leaves the text after it.
inline std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(least(taken.size() + 1, text.size()));
  return taken;
}

constexpr Size kAny = -1;
using Dtypes = std::initializer_list<Dtype>;
using Shape = std::initializer_list<Size>;

class Call {
 public:
  static constexpr int kMostArrays = 16, kMostSettings = 16;

  // The names are separated by spaces. Inputs and results are one list.
  Call(std::string_view array_names, const Array* arrays, Size num_arrays, std::string_view setting_names,
       const double* settings, Size num_settings);

  // The only ways to an array, so none is touched unchecked. An axis of kAny may have any size but 0.
  Array array(const char* name, Dtypes dtypes, Shape shape) const;
  Array optional(const char* name, Dtypes dtypes, Shape shape) const;

  double number(const char* name, double absent = 0) const;
  Size integer(const char* name, Size low, Size high) const;
  bool flag(const char* name) const { return integer(name, 0, 1); }

 private:
  std::string_view array_names_[kMostArrays], setting_names_[kMostSettings];
  const Array* arrays_;
  const double* settings_;
  Size num_arrays_, num_settings_;
};

}  // namespace tpullm
