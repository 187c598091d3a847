// What every XLA binding needs: buffer checks, and dispatch on the element type.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/cpu/pages.h"
#include "common/device.h"
#include "common/random.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgrad {

namespace ffi = xla::ffi;

template <class T>
constexpr ffi::DataType data_type() {
  if constexpr (std::is_same_v<T, float>) return ffi::F32;
  if constexpr (std::is_same_v<T, double>) return ffi::F64;
  if constexpr (std::is_same_v<T, BFloat16>) return ffi::BF16;
  if constexpr (std::is_same_v<T, Half>) return ffi::F16;
  if constexpr (std::is_same_v<T, uint8_t>) return ffi::U8;
  if constexpr (std::is_same_v<T, uint32_t>) return ffi::U32;
  if constexpr (std::is_same_v<T, int32_t>) return ffi::S32;
  if constexpr (std::is_same_v<T, int64_t>) return ffi::S64;
}

// Calls f(T{}) for the one of Types that `type` names.
template <class... Types, class F>
ffi::Error dispatch_type(ffi::DataType type, F&& f) {
  ffi::Error error = ffi::Error::InvalidArgument("jaxgrad: no kernel for this element type");
  (void)((type == data_type<Types>() && (error = f(Types{}), true)) || ...);
  return error;
}

inline auto bind_cpu() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }
inline auto bind_cuda() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().RemainingRets(); }

// For CUDA handlers that never synchronise, and so may be replayed from a command buffer.
inline constexpr auto kReplayable = ffi::Traits::kCmdBufferCompatible;

using Integers = ffi::Span<const int64_t>;
using Extents = std::vector<int64_t>;
inline constexpr bool kOptional = true;

// Hands out a call's buffers in order, as typed pointers, and remembers the first whose type or shape is wrong.
// An absent buffer has shape (0,), and gives null.
class Buffers {
 public:
  Buffers(std::string_view op, ffi::RemainingArgs operands, ffi::RemainingRets results)
      : op_(op), operands_(operands), results_(results) {}

  static Buffers on_cpu(std::string_view op, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    Buffers b(op, operands, results);
    for (size_t i = 0; const Slot slot = b.result_at(i); ++i)
      cpu::prefer_huge_pages(slot->untyped_data(), slot->size_bytes());
    return b;
  }

  // Sizes come from the buffers themselves. What is not there reads as 0, and fails its check later.
  int64_t extent(size_t operand, size_t axis) const { return extent_of(operand_at(operand), axis); }
  int64_t result_extent(size_t result, size_t axis) const { return extent_of(result_at(result), axis); }
  ffi::DataType type(size_t operand) const { return type_of(operand_at(operand)); }
  ffi::DataType result_type(size_t result) const { return type_of(result_at(result)); }

  template <class T>
  const T* operand(std::string_view name, const Extents& shape, bool optional = false) {
    return check<T>(name, operand_at(next_operand_++), shape, optional);
  }

  template <class T>
  T* result(std::string_view name, const Extents& shape, bool optional = false) {
    return check<T>(name, result_at(next_result_++), shape, optional);
  }

  // For kernels that were compiled for their elements' type, of which the handler knows just the size.
  const void* sized_operand(std::string_view name, const Extents& shape, int64_t element_bytes, bool optional = false) {
    return check_size(name, operand_at(next_operand_++), shape, element_bytes, optional);
  }

  void* sized_result(std::string_view name, const Extents& shape, int64_t element_bytes) {
    return check_size(name, result_at(next_result_++), shape, element_bytes, false);
  }

  void expect(bool holds, std::string_view otherwise) {
    if (!holds && !failed()) message_ = std::string(op_) + ": " + std::string(otherwise);
  }

  bool failed() const { return !message_.empty(); }

  // Calls run(), which returns a Failure, if all checks have passed. It may make more checks of its own.
  template <class Run>
  ffi::Error finish(Run run) {
    const Failure failure = failed() ? nullptr : run();
    if (failed()) return ffi::Error::InvalidArgument(message_);
    return failure ? ffi::Error::Internal(std::string(op_) + ": " + failure) : ffi::Error::Success();
  }

 private:
  using Slot = std::optional<ffi::AnyBuffer>;

  Slot operand_at(size_t i) const {
    auto buffer = operands_.get<ffi::AnyBuffer>(i);
    return buffer.has_value() ? Slot(buffer.value()) : std::nullopt;
  }

  Slot result_at(size_t i) const {
    auto buffer = results_.get<ffi::AnyBuffer>(i);
    return buffer.has_value() ? Slot(*buffer.value()) : std::nullopt;
  }

  static int64_t extent_of(const Slot& slot, size_t axis) {
    return slot && axis < slot->dimensions().size() ? slot->dimensions()[axis] : 0;
  }

  static ffi::DataType type_of(const Slot& slot) { return slot ? slot->element_type() : ffi::DataType::INVALID; }

  template <class Range>
  static std::string describe(const Range& shape) {
    std::string text;
    for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "(" + text + ")";
  }

  template <class T>
  T* check(std::string_view name, const Slot& slot, const Extents& shape, bool optional) {
    return static_cast<T*>(check_buffer(name, slot, shape, type_of(slot) == data_type<T>(), optional));
  }

  void* check_size(std::string_view name, const Slot& slot, const Extents& shape, int64_t bytes, bool optional) {
    return check_buffer(name, slot, shape, slot && int64_t(ffi::ByteWidth(type_of(slot))) == bytes, optional);
  }

  void* check_buffer(std::string_view name, const Slot& slot, const Extents& shape, bool type_fits, bool optional) {
    if (!slot) return expect(false, std::string(name) + " is missing"), nullptr;
    const auto got = slot->dimensions();
    if (optional && got.size() == 1 && got[0] == 0) return nullptr;
    if (!type_fits) expect(false, std::string(name) + " has the wrong element type");
    if (!std::equal(shape.begin(), shape.end(), got.begin(), got.end())) {
      expect(false, std::string(name) + " needs shape " + describe(shape) + ", got " + describe(got));
    }
    return slot->untyped_data();
  }

  std::string_view op_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t next_operand_ = 0, next_result_ = 0;
  std::string message_;
};

// Reads the next three operands.
template <class Real>
Dropout<Real> read_dropout(Buffers& b, int64_t groups, int64_t batch, bool optional) {
  const auto* seeds = b.operand<uint32_t>("seed", {groups, 3}, optional);
  const auto* scales = b.operand<Real>("scale", {groups}, !seeds);
  const auto* starts = b.operand<uint32_t>("start", {groups, batch, 2}, !seeds);
  return {reinterpret_cast<const Seed*>(seeds), scales, reinterpret_cast<const Position*>(starts)};
}

}  // namespace jaxgrad
