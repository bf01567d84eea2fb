// Tensors as the comparison sees them: row-major floats, loaded one at a time.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "fakequant/io/dtype.hpp"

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

  std::string full_name() const { return file.empty() ? name : file + ":" + name; }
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
    T value;
    std::memcpy(static_cast<void*>(&value), &bytes[i * sizeof(T)], sizeof(T));
    values[i] = static_cast<float>(value);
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
      return floats_from<double>;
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
