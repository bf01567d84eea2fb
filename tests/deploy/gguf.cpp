// The GGUF types against ggml's decoder and quantizer.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <fakequant/deploy/gguf.hpp>
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace gguf = deploy::gguf;
using Bytes = std::vector<std::uint8_t>;
using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Scheme scheme_of(const Case& c) { return parse_scheme("gguf:" + c.text("name")); }

Rows real_weights() {
  const Array<std::uint32_t> bits = cases("ggml", "weights").at(0).array<std::uint32_t>("bfloat16");
  Rows x(bits.shape[0], bits.shape[1]);
  for (std::size_t i = 0; i < bits.values.size(); ++i)
    x.data()[i] = detail::bit_cast<float>(bits.values[i] << 16);
  return x;
}

Values decoded_values(const Bytes& bytes, const Scheme& scheme, std::int64_t rows,
                      std::int64_t columns) {
  return values_of(dequantize(gguf::decode(bytes, scheme, rows, columns)));
}

TEST_CASE("each GGUF type has ggml's number and size") {
  for (const Case& c : cases("ggml", "type")) {
    INFO(c.label());
    const gguf::Type type = gguf::type_of(scheme_of(c));
    CHECK(type.name == c.text("name"));
    CHECK(type.id == c.integer("id"));
    CHECK(type.block_size == c.integer("block_size"));
    CHECK(type.block_bytes == c.integer("block_bytes"));
    CHECK(bits_per_weight(scheme_of(c), {3, 512}) == 8.0 * type.block_bytes / type.block_size);
  }
}

TEST_CASE("GGUF blocks decode to ggml's values, and encode to blocks of the same values") {
  for (const Case& c : cases("ggml", "type")) {
    for (const std::string source : {"random", "own"}) {
      INFO(c.label() << ", " << source);
      const Bytes bytes = c.array<std::uint8_t>(source + "_bytes").values;
      const Array<float> want = c.array<float>(source + "_values");
      const Scheme scheme = scheme_of(c);
      const deploy::Decoded weight = gguf::decode(bytes, scheme, want.shape[0], want.shape[1]);
      check_same_values(values_of(dequantize(weight)), want.values);
      const Bytes again = gguf::encode(weight);
      check_same_values(decoded_values(again, scheme, want.shape[0], want.shape[1]), want.values);
      // Nested scales may have several sets of codes with the same products.
      if (!scheme.nested) CHECK(again == bytes);
    }
  }
}

TEST_CASE("on real weights, each GGUF type is stored as trained, and within 0.05 dB of ggml") {
  const Rows x = real_weights();
  for (const Case& c : cases("ggml", "type")) {
    INFO(c.label());
    const auto trained = dynamic_fake_quant(x, scheme_of(c));
    const Bytes bytes = gguf::encode(quantize(x, trained.qparams));
    check_same_values(decoded_values(bytes, scheme_of(c), x.rows(), x.cols()),
                      values_of(trained.y));
    const double error = (trained.y.cast<double>() - x.cast<double>()).squaredNorm();
    CHECK(10 * std::log10(error / c.real("squared_error")) <= 0.05);
  }
}

TEST_CASE("GGUF bytes are in row-major order, whatever the layout and type of the codes") {
  const Rows x = real_weights().topRows(3);
  const Eigen::MatrixXf columns = x;
  const QParams q = dynamic_qparams(x, parse_scheme("gguf:q4_k"));
  CHECK(gguf::encode(quantize(columns, q)) == gguf::encode(quantize<std::uint8_t>(x, q)));
}

TEST_CASE("odd blocks reach a GGUF file as they were trained") {
  Rows x = real_weights().topRows(8);
  x.row(0).setZero();
  x.row(1).setConstant(0.3F);
  x.row(2) *= 1e-6F;
  x.row(3) *= 1e9F;
  x.row(4) = x.row(4).cwiseAbs();
  x.row(5).head(32) *= 1e4F;
  x(6, 7) = kInf;
  x.row(7) *= 1e37F;
  for (const Case& c : cases("ggml", "type")) {
    INFO(c.label());
    const auto trained = dynamic_fake_quant(x, scheme_of(c));
    CHECK(trained.y.allFinite());
    CHECK(trained.y.row(0).isZero(0));
    const Bytes bytes = gguf::encode(quantize(x, trained.qparams));
    check_same_values(decoded_values(bytes, scheme_of(c), 8, 256), values_of(trained.y));
  }
}

TEST_CASE("a GGUF type holds any scheme with its levels and storage") {
  CHECK(gguf::type_of(parse_scheme("int[-7,7] per_group(1, 32) scale_type half floor")).id == 2);
  CHECK(gguf::type_of(parse_scheme("gguf:q4_0 search")).id == 2);
  CHECK(gguf::type_of(parse_scheme("gguf:q4_k fit")).id == 12);
  CHECK(gguf::type_of(mxfp4(ScaleRule::mx_rceil)).id == 39);
}

TEST_CASE("a scheme that GGUF cannot hold is refused with the reason and the nearest type") {
  const auto type_of = [](const char* text) { return gguf::type_of(parse_scheme(text)); };
  CHECK_REFUSED("not of the type that GGUF stores. The nearest scheme that it can is gguf:q4_0",
                type_of("int4 group:32"));
  CHECK_REFUSED("some have offsets. The nearest scheme that it can is gguf:q4_1",
                type_of("uint4 group:32 scale_type half"));
  CHECK_REFUSED("those groups. The nearest scheme that it can is gguf:q8_0",
                type_of("gguf:q8_0 column"));
  CHECK(type_of("gguf:q8_0 channel").id == type_of("gguf:q8_0").id);
  CHECK_REFUSED("those levels. The nearest scheme that it can is gguf:iq4_nl",
                type_of("nf4 group:32"));
  CHECK_REFUSED("not nested as GGUF's are", type_of("gguf:q4_k nested(4, int[0,63])"));
  CHECK_REFUSED("gguf:mxfp4", type_of("nvfp4"));
}

TEST_CASE("GGUF data of the wrong size or content is refused") {
  const Scheme q4 = parse_scheme("gguf:q4_0");
  const Rows x = Rows::Ones(2, 48);
  CHECK_REFUSED("rows of a multiple of 32 weights, got 48",
                gguf::encode(quantize(x, dynamic_qparams(x, q4))));
  const Floats flat(32, 1);
  CHECK_REFUSED("outputs x inputs", gguf::encode(quantize(flat, dynamic_qparams(flat, q4))));
  const Eigen::MatrixXi codes = Eigen::MatrixXi::Constant(1, 32, 8);
  CHECK_REFUSED("got 8", gguf::encode(QuantizedTensor{codes, QParams(q4, Floats{1})}));
  CHECK_REFUSED("needs 1 scales, got 2",
                gguf::encode(QuantizedTensor{codes, QParams(q4, Floats{1, 1})}));
  CHECK_REFUSED("needs 36 bytes, got 18", gguf::decode(Bytes(18), q4, 2, 32));
  CHECK_REFUSED("from 1 to 2^40 elements", gguf::decode(Bytes(18), q4, INT64_MAX, 32));
  CHECK_REFUSED("must be finite", gguf::decode(Bytes(18, 0x7C), q4, 1, 32));
  CHECK_REFUSED("finite", gguf::decode(Bytes(17, 0xFF), mxfp4(), 1, 32));
  Bytes fourth_code(66);
  fourth_code[0] = 3;
  CHECK_REFUSED("lie in [-1,1], got 2",
                gguf::decode(fourth_code, parse_scheme("gguf:tq2_0"), 1, 256));
}

}  // namespace
}  // namespace fakequant::test
