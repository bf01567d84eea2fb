// A trained network as it is deployed: integer codes, their scales, and float biases.
#pragma once

#include <cstdint>
#include <vector>

#include "network.hpp"

namespace fashion {

struct IntegerLayer {
  fq::QParams input_qparams;
  fq::QParams weight_qparams;
  MatrixOf<std::int8_t> weight_codes;
  Eigen::RowVectorXf bias;
};

using IntegerModel = std::vector<IntegerLayer>;

/// Takes the codes under the very parameters that a quantized network's forward uses.
IntegerModel to_integers(const Network& network);

/// Multiplies codes by codes into 32-bit sums, and rescales each sum once.
Labels predict(const IntegerModel& model, const Dataset& data);

}  // namespace fashion
