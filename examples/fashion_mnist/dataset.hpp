// Fashion-MNIST, read from its IDX files.
#pragma once

#include <Eigen/Core>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace fashion {

template <class T>
using MatrixOf = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Matrix = MatrixOf<float>;
using Labels = std::vector<std::uint8_t>;

constexpr int image_side = 28;
constexpr int pixel_count = image_side * image_side;
constexpr int class_count = 10;

/// The network's input is `pixel * pixel_scale`, so the pixels are its 8-bit codes.
constexpr float pixel_scale = 1.0F / 255;

struct Dataset {
  MatrixOf<std::uint8_t> pixels;  ///< One image a row.
  Labels labels;
};

/// Reads the part "train" or "t10k" from `folder`, gzipped or not. Throws std::runtime_error.
Dataset load_dataset(const std::filesystem::path& folder, const std::string& part);

}  // namespace fashion
