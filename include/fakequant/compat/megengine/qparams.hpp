// MegEngine's quantized types and its QParams.
#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/scheme/qparams.hpp"

namespace fakequant::compat::megengine {

struct QuantDtypeMeta {
  std::string name;
  std::string cname;         ///< its name in an exported model; empty if it cannot be exported
  std::string np_dtype_str;  ///< what its codes are stored as
  std::int64_t qmin;
  std::int64_t qmax;

  bool is_unsigned() const { return np_dtype_str.compare(0, 1, "u") == 0; }
};

enum class QuantMode { symmetric, asymmetric };

/// A copy of a number or a small tensor. Left empty, it is MegEngine's None.
class Parameter {
 public:
  Parameter() = default;
  Parameter(float value) : shape_(), values_{value} {}

  template <class X, class = detail::ElementOf<X>>
  FAKEQUANT_TAGGED Parameter(const X& tensor) : values_(detail::flat_floats(tensor, shape_)) {}

  bool empty() const { return values_.empty(); }
  const Shape& shape() const { return shape_; }
  const std::vector<float>& values() const { return values_; }
  FAKEQUANT_TAGGED View<const float> view() const {
    return fakequant::view(values_.data(), shape_);
  }

 private:
  Shape shape_{0};
  std::vector<float> values_;
};

struct QParams {
  QuantMode mode = QuantMode::symmetric;
  std::optional<QuantDtypeMeta> dtype_meta = {};
  Parameter scale = {};
  Parameter zero_point = {};

  /// Takes the other's fields; from LSQParams, all but `grad_scale`.
  void update(const QParams& other) { *this = other; }
};

struct LSQParams : QParams {
  std::optional<float> grad_scale = {};

  void update(const LSQParams& other) { *this = other; }
};

/// The type of an exported tensor.
struct QuantizedDtype {
  std::string name;
  std::string np_dtype_str;
  float scale;
  std::optional<std::int64_t> zero_point;  ///< of unsigned types only
};

inline bool operator==(const QuantDtypeMeta& a, const QuantDtypeMeta& b) {
  return a.name == b.name && a.cname == b.cname && a.np_dtype_str == b.np_dtype_str &&
         a.qmin == b.qmin && a.qmax == b.qmax;
}
inline bool operator==(const Parameter& a, const Parameter& b) {
  return a.values() == b.values() && (a.values().size() <= 1 || a.shape() == b.shape());
}
inline bool operator==(const QParams& a, const QParams& b) {
  return a.mode == b.mode && a.dtype_meta == b.dtype_meta && a.scale == b.scale &&
         a.zero_point == b.zero_point;
}
inline bool operator==(const LSQParams& a, const LSQParams& b) {
  return static_cast<const QParams&>(a) == static_cast<const QParams&>(b) &&
         a.grad_scale == b.grad_scale;
}
inline bool operator==(const QParams& /*plain*/, const LSQParams& /*lsq*/) { return false; }
inline bool operator==(const LSQParams& /*lsq*/, const QParams& /*plain*/) { return false; }

inline bool operator!=(const QuantDtypeMeta& a, const QuantDtypeMeta& b) { return !(a == b); }
inline bool operator!=(const Parameter& a, const Parameter& b) { return !(a == b); }
inline bool operator!=(const QParams& a, const QParams& b) { return !(a == b); }
inline bool operator!=(const LSQParams& a, const LSQParams& b) { return !(a == b); }
inline bool operator!=(const QParams& a, const LSQParams& b) { return !(a == b); }
inline bool operator!=(const LSQParams& a, const QParams& b) { return !(a == b); }

inline std::string to_string(QuantMode mode) {
  return mode == QuantMode::symmetric ? "symmetric" : "asymmetric";
}

/// "None", "0.5" or "[0.5, 2]".
inline std::string to_string(const Parameter& parameter) {
  if (parameter.empty()) return "None";
  std::string text;
  for (const float value : parameter.values()) {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%g", value);
    text += detail::join({text.empty() ? "" : ", ", digits});
  }
  return parameter.values().size() == 1 ? text : detail::join({"[", text, "]"});
}

/// "QParams(mode=symmetric, dtype_meta=qint8, scale=0.5, zero_point=None)".
inline std::string to_string(const QParams& q) {
  return detail::join({"QParams(mode=", to_string(q.mode), ", dtype_meta=",
                       q.dtype_meta ? q.dtype_meta->name : "None", ", scale=", to_string(q.scale),
                       ", zero_point=", to_string(q.zero_point), ")"});
}

inline std::string to_string(const LSQParams& q) {
  std::string text = to_string(static_cast<const QParams&>(q));
  const Parameter grad_scale = q.grad_scale ? Parameter(*q.grad_scale) : Parameter();
  return text.insert(text.size() - 1, detail::join({", grad_scale=", to_string(grad_scale)}));
}

inline std::ostream& operator<<(std::ostream& out, const QParams& q) { return out << to_string(q); }
inline std::ostream& operator<<(std::ostream& out, const LSQParams& q) {
  return out << to_string(q);
}

inline namespace FAKEQUANT_ABI {

/// One of MegEngine's built-in types.
inline QuantDtypeMeta quant_dtype(const std::string& name) {
  const QuantDtypeMeta table[] = {{"quint8", "Quantized8Asymm", "uint8", 0, 255},
                                  {"qint8", "QuantizedS8", "int8", -128, 127},
                                  {"qint8_narrow", "QuantizedS8", "int8", -127, 127},
                                  {"quint4", "Quantized4Asymm", "uint8", 0, 15},
                                  {"qint4", "QuantizedS4", "int8", -8, 7},
                                  {"quint2", "", "uint8", 0, 3},
                                  {"qint2", "", "int8", -2, 1},
                                  {"qint1", "QuantizedS1", "int8", 0, 1},
                                  {"qint32", "QuantizedS32", "int32", INT32_MIN, INT32_MAX}};
  std::string known;
  for (const QuantDtypeMeta& meta : table) {
    if (meta.name == name) return meta;
    known += detail::join({known.empty() ? "" : ", ", meta.name});
  }
  detail::fail("quant_dtype", {"the types are ", known, "; got '", name, "'"});
}

inline QParams create_qparams(QuantMode mode = QuantMode::symmetric,
                              std::optional<QuantDtypeMeta> dtype_meta = {}, Parameter scale = {},
                              Parameter zero_point = {}) {
  return {mode, std::move(dtype_meta), std::move(scale), std::move(zero_point)};
}

/// The same, with a built-in type.
inline QParams create_qparams(QuantMode mode, const std::string& dtype, Parameter scale = {},
                              Parameter zero_point = {}) {
  return {mode, quant_dtype(dtype), std::move(scale), std::move(zero_point)};
}

/// An unsigned type needs an integer zero point in its range, and a signed one must have none.
inline QuantizedDtype get_quantized_dtype(const QParams& q) {
  constexpr const char* kOp = "get_quantized_dtype";
  if (!q.dtype_meta || q.scale.values().size() != 1) {
    detail::fail(kOp, {"needs a dtype and one scale, got ", to_string(q)});
  }
  const QuantDtypeMeta& meta = *q.dtype_meta;
  if (meta.cname.empty()) detail::fail(kOp, {meta.name, " cannot be exported"});
  const std::vector<float>& zero_point = q.zero_point.values();
  if (zero_point.size() != (meta.is_unsigned() ? 1U : 0U)) {
    detail::fail(kOp, {meta.name, meta.is_unsigned() ? " needs one" : " cannot have a",
                       " zero point, got ", to_string(q.zero_point)});
  }
  const Scheme levels = affine(IntFormat{meta.qmin, meta.qmax});
  detail::check_scales(kOp, levels, q.scale.values().data(), 1, 1);
  QuantizedDtype dtype{meta.cname, meta.np_dtype_str, q.scale.values()[0], {}};
  if (zero_point.empty()) return dtype;
  detail::check_zero_points(kOp, levels, zero_point.data(), 1);
  dtype.zero_point = static_cast<std::int64_t>(zero_point[0]);
  return dtype;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::compat::megengine
