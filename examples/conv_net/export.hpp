// What graph.py reads: the layers' integers, and the logits that a runtime has to give.
#pragma once

#include <filesystem>

#include "network.hpp"

namespace conv_net {

/// The network's last forward must have been in evaluation, and given the last of these logits.
void export_network(Network& network, const fq::IntegerRuntime& runtime,
                    const fashion::Dataset& test, const Matrix& logits,
                    const std::filesystem::path& path);

}  // namespace conv_net
