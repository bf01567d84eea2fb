// The files that to_onnx.py and check_onnx.py read.
#pragma once

#include <filesystem>

#include "integer_model.hpp"

namespace fashion {

/// Writes each layer's packed codes, scales, zero points and bias as safetensors.
void export_model(const IntegerModel& model, const std::filesystem::path& path);

/// Writes what a runtime has to reproduce: the weights and predictions of the training forward.
void export_expected(Network& network, const Dataset& test, const std::filesystem::path& path);

}  // namespace fashion
