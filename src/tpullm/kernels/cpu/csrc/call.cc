#include "call.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace tpullm {
namespace {

void split(std::string_view text, Size count, Size room, std::string_view* names) {
  Size taken = 0;
  for (; !text.empty() && taken < room; ++taken) names[taken] = take_until(' ', text);
  if (taken != count || !text.empty()) refuse("the call's names do not match its values");
}

Size find(std::string_view name, const std::string_view* names, Size count) {
  for (Size i = 0; i < count; ++i) {
    if (names[i] == name) return i;
  }
  return -1;
}

std::string spelt(const Size* shape, Size rank) {
  std::string text;
  for (Size i = 0; i < rank; ++i) text += (i ? ", " : "") + (shape[i] < 0 ? "*" : std::to_string(shape[i]));
  return "[" + text + "]";
}

}  // namespace

void refuse(const char* format, ...) {
  char message[400];
  std::va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

Call::Call(std::string_view array_names, const Array* arrays, Size num_arrays, std::string_view setting_names,
           const double* settings, Size num_settings)
    : arrays_(arrays), settings_(settings), num_arrays_(num_arrays), num_settings_(num_settings) {
  split(array_names, num_arrays, kMostArrays, array_names_);
  split(setting_names, num_settings, kMostSettings, setting_names_);
}

Array Call::array(const char* name, Dtypes dtypes, Shape shape) const {
  const Array argument = optional(name, dtypes, shape);
  if (!argument) refuse("%s is missing", name);
  return argument;
}

Array Call::optional(const char* name, Dtypes dtypes, Shape shape) const {
  const Size index = find(name, array_names_, num_arrays_);
  if (index < 0) return {};
  const Array& argument = arrays_[index];
  bool known = false, fits = argument.rank == Size(shape.size());
  for (const Dtype dtype : dtypes) known |= argument.dtype == dtype;
  if (!known) refuse("%s has a dtype that the kernel does not take", name);
  for (int axis = 0; fits && axis < argument.rank; ++axis) {
    const Size wanted = shape.begin()[axis];
    fits = argument.shape[axis] > 0 && (wanted == kAny || argument.shape[axis] == wanted);
  }
  if (!fits) {
    refuse("%s has shape %s, and must have shape %s with no empty axis", name,
           spelt(argument.shape, argument.rank).c_str(), spelt(shape.begin(), shape.size()).c_str());
  }
  return argument;
}

double Call::number(const char* name, double absent) const {
  const Size index = find(name, setting_names_, num_settings_);
  return index < 0 ? absent : settings_[index];
}

Size Call::integer(const char* name, Size low, Size high) const {
  const double value = number(name);
  if (!(value >= low && value <= high)) {
    refuse("%s is %g, and must be from %ld to %ld", name, value, long(low), long(high));
  }
  return Size(value);
}

}  // namespace tpullm
