// What graph.py reads: the layers' integers, and the logits that a runtime has to give.
#pragma once

#include <filesystem>

#include "network.hpp"

namespace conv_net {

/// Throws if some layer's last forward was not in integers.
void check_exportable(const Network& network);

/// The network's last forward must have been in evaluation, and given the last of these logits.
void export_network(const Network& network, const fq::IntegerRuntime& runtime,
                    const fashion::Dataset& test, const Matrix& logits,
                    const std::filesystem::path& path);

}  // namespace conv_net
