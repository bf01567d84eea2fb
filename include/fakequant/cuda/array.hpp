// A tensor in device memory, which a thread reads and writes one element at a time.
#pragma once

#include <cstdint>

#include "fakequant/core/any_view.hpp"
#include "fakequant/cuda/strip.hpp"
#include "fakequant/scheme/format.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// It has any element type and strides. One with no `data` stands for an argument that was left
/// out.
struct Array {
  void* data = nullptr;
  ElementType type = ElementType::float32;
  bool is_plain = true;  // dense floats
  bool accumulates = false;
  std::int64_t first = 0;    // the position of its first element
  IntFormat codes = qint32;  // where integers saturate
  Indexer place;

  Array() = default;
  Array(const Layout& tensor, const Strided& walk)
      : data(tensor.data),
        type(tensor.type),
        is_plain(type == ElementType::float32 && walk.is_dense()),
        place(walk) {}

  /// Dense values, which have the positions from `from` on.
  template <class T>
  Array(T* values, std::int64_t from)
      : data(values),
        type(element_type<T>()),
        is_plain(type == ElementType::float32),
        first(from) {}

  template <class T>
  FAKEQUANT_FORMULA One<T> get(std::int64_t position) const {
    using V = One<T>;
    if (is_plain) return V(as<float>()[position - first]);
    const std::int64_t i = place(position - first);
    if (type == ElementType::bfloat16) return V(from_bfloat16(as<std::uint16_t>()[i]));
    if (type <= ElementType::float64) {
      if (type < ElementType::float32) return V(from_half(as<std::uint16_t>()[i]));
      return type < ElementType::float64 ? V(as<float>()[i]) : V(as<double>()[i]);
    }
    if (type <= ElementType::uint8)
      return type < ElementType::uint8 ? V(as<std::int8_t>()[i]) : V(as<std::uint8_t>()[i]);
    if (type <= ElementType::uint16)
      return type < ElementType::uint16 ? V(as<std::int16_t>()[i]) : V(as<std::uint16_t>()[i]);
    if (type <= ElementType::uint32)
      return type < ElementType::uint32 ? V(as<std::int32_t>()[i]) : V(as<std::uint32_t>()[i]);
    return V(as<std::int64_t>()[i]);
  }

  /// For an array of reals.
  template <class T>
  FAKEQUANT_FORMULA void set(std::int64_t position, One<T> value) const {
    const One<float> narrow(value.value);
    if (is_plain) return void(as<float>()[position - first] = narrow.value);
    const std::int64_t i = place(position - first);
    if (type < ElementType::float32) {
      as<std::uint16_t>()[i] =
          type < ElementType::bfloat16 ? to_half(narrow.value) : to_bfloat16(narrow.value);
    } else if (type < ElementType::float64) {
      as<float>()[i] = narrow.value;
    } else {
      as<double>()[i] = One<double>(value.value).value;
    }
  }

  /// For an array of any type. To an integer type, a value is whole or else NaN.
  template <class T>
  FAKEQUANT_FORMULA void set_number(std::int64_t position, One<T> value) const {
    if (type <= ElementType::float64) return set(position, value);
    // In this range, the sum with 1.5 * 2^52 has the whole number in its low bits.
    using D = One<double>;
    const D carrier(0x1.8p52);
    const D bounded = min(max(D(value.value), D(codes.qmin)), D(codes.qmax));
    const auto whole =
        static_cast<std::int64_t>(bits_of((bounded + carrier).value) - bits_of(carrier.value));
    const std::int64_t i = place(position - first);
    if (type <= ElementType::uint8)
      return void(as<std::uint8_t>()[i] = static_cast<std::uint8_t>(whole));
    if (type <= ElementType::uint16)
      return void(as<std::uint16_t>()[i] = static_cast<std::uint16_t>(whole));
    if (type <= ElementType::uint32)
      return void(as<std::uint32_t>()[i] = static_cast<std::uint32_t>(whole));
    as<std::int64_t>()[i] = whole;
  }

  /// Writes a gradient in floats or doubles, or adds it to what is there in that type.
  FAKEQUANT_FORMULA void deliver(std::int64_t position, One<double> gradient) const {
    if (is_plain && !accumulates) return set(position, gradient);
    const std::int64_t i = place(position - first);
    if (type == ElementType::float64) return deliver_to(as<double>()[i], gradient);
    deliver_to(as<float>()[i], gradient);
  }

  template <class T>
  FAKEQUANT_FORMULA void deliver_to(T& element, One<double> gradient) const {
    const One<T> own(gradient.value);
    element = (accumulates ? One<T>(element) + own : own).value;
  }

  template <class Stored>
  FAKEQUANT_FORMULA Stored* as() const {
    return static_cast<Stored*>(data);
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
