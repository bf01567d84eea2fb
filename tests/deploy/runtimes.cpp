// The other targets against their own decoders.
#include <cstdint>
#include <string>
#include <vector>

#include <fakequant/deploy/bitsandbytes.hpp>
#include <fakequant/deploy/compressed_tensors.hpp>
#include <fakequant/deploy/nvidia.hpp>
#include <fakequant/deploy/onnxruntime.hpp>
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace ort = deploy::onnxruntime;
namespace ct = deploy::compressed_tensors;
namespace bnb = deploy::bitsandbytes;
namespace nvidia = deploy::nvidia;
using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class T>
std::vector<T> field(const Case& c, const std::string& name) {
  return c.has(name) ? c.array<T>(name).values : std::vector<T>();
}

void check_decoded(const Case& c, const deploy::Decoded& weight) {
  check_same_values(values_of(dequantize(weight)), c.array<float>("values").values);
}

Rows some_weights() {
  return Rows::NullaryExpr(5, 256, [](Eigen::Index row, Eigen::Index column) {
    return static_cast<float>(row * ((column * 37 + row) % 101 - 45)) / 97;
  });
}

auto trained(const std::string& scheme, const Rows& x = some_weights()) {
  return quantize(x, dynamic_qparams(x, parse_scheme(scheme)));
}

TEST_CASE("MatMulNBits decodes as ONNX Runtime does, and encodes to the same inputs") {
  for (const Case& c : cases("runtimes", "MatMulNBits")) {
    INFO(c.label());
    const ort::MatMulNBits node{c.integer("K"),
                                c.integer("N"),
                                static_cast<int>(c.integer("bits")),
                                c.integer("block_size"),
                                field<std::uint8_t>(c, "B"),
                                field<float>(c, "scales"),
                                field<std::uint8_t>(c, "zero_points")};
    check_decoded(c, ort::decode(node));
    const ort::MatMulNBits again = ort::encode(ort::decode(node));
    CHECK(std::tie(again.K, again.N, again.bits, again.block_size) ==
          std::tie(node.K, node.N, node.bits, node.block_size));
    CHECK(again.B == node.B);
    CHECK(again.scales == node.scales);
    CHECK(again.zero_points == node.zero_points);
  }
}

TEST_CASE("pack-quantized decodes as compressed-tensors does, and encodes to the same tensors") {
  for (const Case& c : cases("runtimes", "pack_quantized")) {
    INFO(c.label());
    const auto shape = field<std::int64_t>(c, "weight_shape");
    const ct::PackQuantized layer{shape[0],
                                  shape[1],
                                  static_cast<int>(c.integer("num_bits")),
                                  c.integer("group_size"),
                                  field<std::int32_t>(c, "weight_packed"),
                                  field<float>(c, "weight_scale"),
                                  field<std::int32_t>(c, "weight_zero_point")};
    check_decoded(c, ct::decode(layer));
    const ct::PackQuantized again = ct::encode(ct::decode(layer));
    CHECK(std::tie(again.rows, again.columns, again.num_bits, again.group_size) ==
          std::tie(layer.rows, layer.columns, layer.num_bits, layer.group_size));
    CHECK(again.weight_packed == layer.weight_packed);
    CHECK(again.weight_scale == layer.weight_scale);
    // Symmetric 1-bit is no scheme, so it is read as affine.
    if (layer.num_bits > 1) CHECK(again.weight_zero_point == layer.weight_zero_point);
    check_decoded(c, ct::decode(again));
  }
}

TEST_CASE("NF4 decodes as bitsandbytes does, and encodes to the same bytes") {
  for (const Case& c : cases("runtimes", "nf4")) {
    const auto shape = c.array<float>("values").shape;
    const bnb::Nf4 layer{shape[0], shape[1], c.integer("blocksize"),
                         field<std::uint8_t>(c, "weight"), field<float>(c, "absmax")};
    check_decoded(c, bnb::decode(layer));
    CHECK(bnb::encode(bnb::decode(layer)).weight == layer.weight);
    CHECK(bnb::encode(bnb::decode(layer)).absmax == layer.absmax);
  }
}

TEST_CASE("NVFP4 decodes and quantizes as Model Optimizer does, under a given tensor scale too") {
  for (const Case& c : cases("runtimes", "nvfp4")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const nvidia::Nvfp4 layer{x.shape[0], x.shape[1], field<std::uint8_t>(c, "weight"),
                              field<std::uint8_t>(c, "weight_scale"),
                              static_cast<float>(c.real("weight_scale_2"))};
    check_decoded(c, nvidia::decode(layer));
    CHECK(nvidia::encode(nvidia::decode(layer)).weight == layer.weight);

    Scheme scheme = parse_scheme("nvfp4:modelopt");
    if (c.flag("is_given")) scheme.tensor_scale = layer.weight_scale_2;
    const Rows matrix = Eigen::Map<const Rows>(x.values.data(), x.shape[0], x.shape[1]);
    const auto own = dynamic_fake_quant(matrix, scheme);
    check_same_values(values_of(own.y), c.array<float>("values").values);
    const nvidia::Nvfp4 written = nvidia::encode(quantize(matrix, own.qparams));
    CHECK(written.weight_scale == layer.weight_scale);
    CHECK(written.weight_scale_2 == layer.weight_scale_2);
  }
}

TEST_CASE("each target gives back the forward of the schemes that it holds") {
  const auto check = [](const auto& weight, const deploy::Decoded& decoded) {
    INFO(to_string(weight.qparams.scheme()));
    check_same_values(values_of(dequantize(decoded)),
                      values_of(fake_quant(some_weights(), weight.qparams)));
  };
  for (const char* scheme :
       {"onnxruntime:int2", "onnxruntime:int4", "onnxruntime:int8", "onnxruntime:uint2",
        "onnxruntime:uint4", "onnxruntime:uint8", "compressed_tensors:int4",
        "compressed_tensors:int8", "compressed_tensors:uint4", "compressed_tensors:uint8",
        "gguf:q6_k", "gguf:tq2_0", "mxint8", "int3 affine group:16", "uint4 symmetric group:64",
        "int[0,9] group:32", "uint1 group:32"}) {
    const auto weight = trained(scheme);
    check(weight, ort::decode(ort::encode(weight)));
    check(weight, ct::decode(ct::encode(weight)));
  }
  check(trained("int5 token"), ct::decode(ct::encode(trained("int5 token"))));
  for (const char* scheme : {"bitsandbytes:nf4", "nf4 group:128 search signed_scales"})
    check(trained(scheme), bnb::decode(bnb::encode(trained(scheme))));
  for (const char* scheme : {"nvfp4", "nvfp4:modelopt", "nvfp4:transformer_engine tensor_scale 3"})
    check(trained(scheme), nvidia::decode(nvidia::encode(trained(scheme))));
  CHECK(ort::encode(trained("uint4 symmetric group:64")).zero_points.empty());
}

TEST_CASE("each target refuses other schemes, with the reason and the nearest that it holds") {
  CHECK_REFUSED("no offsets. The nearest scheme that it can is onnxruntime:uint4",
                ort::encode(trained("gguf:q4_1")));
  CHECK_REFUSED("or 256 weights. The nearest scheme that it can is onnxruntime:int8",
                ort::encode(trained("int8 channel")));
  CHECK_REFUSED("fit in 8 bits", ort::encode(trained("int9 group:32")));
  CHECK_REFUSED("onnx or pytorch", ort::encode(trained("int8 group:32 paddle")));
  CHECK_REFUSED("must be integers. The nearest scheme that it can is compressed_tensors:int4",
                ct::encode(trained("nf4")));
  CHECK_REFUSED("lie along rows", ct::encode(trained("int4 column")));
  CHECK_REFUSED("multiple of 96 weights, got 256", ct::encode(trained("int4 group:96")));
  CHECK_REFUSED("NF4's. The nearest scheme that it can is bitsandbytes:nf4",
                bnb::encode(trained("int4 group:64")));
  CHECK_REFUSED("from 64 to 4096", bnb::encode(trained("nf4 group:32")));
  CHECK_REFUSED("nvfp4 rule. The nearest scheme that it can is nvfp4:",
                nvidia::encode(trained("mxfp4")));
}

TEST_CASE("each target refuses arrays of the wrong size") {
  ort::MatMulNBits node = ort::encode(trained("onnxruntime:uint4"));
  node.zero_points.pop_back();
  CHECK_REFUSED("20 bytes of zero points, got 19", ort::decode(node));
  node.B.pop_back();
  CHECK_REFUSED("640 bytes in B, got 639", ort::decode(node));
  CHECK_REFUSED("bits is 2, 4 or 8", ort::decode({}));
  ct::PackQuantized layer = ct::encode(trained("compressed_tensors:uint4"));
  layer.weight_zero_point.pop_back();
  CHECK_REFUSED("2 words of zero points, got 1", ct::decode(layer));
  layer.weight_packed.pop_back();
  CHECK_REFUSED("160 words in weight_packed, got 159", ct::decode(layer));
  CHECK_REFUSED("32 bytes, got 0", bnb::decode({1, 64, 64, {}, {1}}));
  CHECK_REFUSED("1 block scales, got 0",
                nvidia::decode({1, 16, std::vector<std::uint8_t>(8), {}, 1}));
}

}  // namespace
}  // namespace fakequant::test
