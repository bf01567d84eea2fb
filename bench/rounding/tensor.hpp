// Tensors as the comparison sees them: row-major floats, loaded one at a time.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/core/bits.hpp"
#include "fakequant/io/dtype.hpp"
#include "rounding/magnitude.hpp"

namespace rounding {

namespace fq = fakequant;

using Extents = std::vector<std::int64_t>;

inline std::int64_t elements(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// A tensor that has been found and checked, but not read yet.
struct Source {
  std::string name;
  Extents shape;
  std::string stored_as;
  std::function<std::vector<float>()> load;  ///< empty if the elements are not floats
  std::string file = {};                     ///< set where several files might hold the same name
  bool listed = true;  ///< false if its shard holds it but the index does not say so

  std::string full_name() const { return file.empty() ? name : file + ":" + name; }
};

/// A file that is open only from the first load of one of its tensors until the last of their
/// sources is gone, so that there can be more files than a process may have open.
template <class Reader>
class Reopened {
 public:
  explicit Reopened(std::filesystem::path path) : path_(std::move(path)) {}

  Reader& get() const { return *reader_ ? **reader_ : reader_->emplace(path_); }

 private:
  std::filesystem::path path_;
  std::shared_ptr<std::optional<Reader>> reader_ = std::make_shared<std::optional<Reader>>();
};

struct Tensor {
  Extents shape;
  std::vector<float> values;

  /// A tensor counts as a matrix of its first axis by all the others; a vector as one row.
  std::int64_t rows() const { return shape.size() < 2 ? 1 : shape[0]; }
  std::int64_t columns() const { return size() / rows(); }
  std::int64_t size() const { return static_cast<std::int64_t>(values.size()); }
};

template <class T>
std::vector<float> floats_from(const std::vector<std::uint8_t>& bytes) {
  std::vector<float> values(bytes.size() / sizeof(T));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(fq::detail::read_as<T>(bytes.data(), i));
  }
  return values;
}

/// If a value would overflow a float or lose precision in it, all take the standard magnitude.
inline std::vector<float> floats_from_doubles(const std::vector<std::uint8_t>& bytes) {
  std::vector<float> values(bytes.size() / sizeof(double));
  double largest = 0;
  bool fit = true;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double size = std::abs(fq::detail::read_as<double>(bytes.data(), i));
    if (!std::isfinite(size) || size == 0) continue;
    largest = std::max(largest, size);
    fit = fit && size >= FLT_MIN && size <= FLT_MAX;
  }
  if (fit) return floats_from<double>(bytes);
  const Standardizer to_standard(largest);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = to_standard(fq::detail::read_as<double>(bytes.data(), i));
  }
  return values;
}

using Decoder = std::vector<float> (*)(const std::vector<std::uint8_t>&);

/// What turns little-endian elements of `dtype` into floats, or null if they are not measured.
inline Decoder decoder(fq::io::DType dtype) {
  switch (dtype) {
    case fq::io::DType::float16:
      return floats_from<Eigen::half>;
    case fq::io::DType::bfloat16:
      return floats_from<Eigen::bfloat16>;
    case fq::io::DType::float32:
      return floats_from<float>;
    case fq::io::DType::float64:
      return floats_from_doubles;
    default:
      return nullptr;
  }
}

/// The row-major order of a tensor whose first axis runs fastest.
inline std::vector<float> from_column_major(const std::vector<float>& values,
                                            const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  std::vector<float> result(values.size());
  Extents index(shape.size(), 0);
  std::int64_t place = 0;
  for (const float value : values) {
    result[static_cast<std::size_t>(place)] = value;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      place += strides[axis];
      if (++index[axis] < shape[axis]) break;
      place -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

inline Tensor transposed(const Tensor& tensor) {
  const Extents shape{tensor.columns(), tensor.rows()};
  return {shape, from_column_major(tensor.values, shape)};
}

}  // namespace rounding
