// The weighted scale search, against its definition.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "algorithms/data.hpp"

namespace fakequant::test {
namespace {

Floats spread_importance(std::size_t count) {
  const Rows normal = random_rows(1, static_cast<Eigen::Index>(count), 5);
  Floats importance(count);
  for (std::size_t i = 0; i < count; ++i) importance[i] = std::exp(1.5F * normal.data()[i]);
  return importance;
}

/// The weighted squared error of each group, or of each nest.
Values errors_of(const Rows& x, const QParams& q, const Floats& importance) {
  const Scheme& scheme = q.scheme();
  const Shape shape{x.rows(), x.cols()};
  const Shape block = detail::block_shape("test", scheme.granularity, shape);
  const Shape grid = grid_shape(scheme.granularity, shape);
  const std::int64_t together = scheme.nested ? scheme.nested->groups : 1;
  const NdArray<float> y = fake_quant(view_of(x), q);
  Values errors(static_cast<std::size_t>(grid.elements() / together));
  for (std::int64_t i = 0; i < x.size(); ++i) {
    const double gap = static_cast<double>(y.data()[i]) - x.data()[i];
    const std::int64_t group = i / x.cols() / block[0] * grid[1] + i % x.cols() / block[1];
    if (std::isfinite(x.data()[i]))
      errors[group / together] += importance[i % importance.size()] * gap * gap;
  }
  return errors;
}

double total(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

std::size_t count_worse(const Values& got, const Values& bound, double tolerance = 0) {
  std::size_t worse = 0;
  for (std::size_t i = 0; i < got.size(); ++i) worse += !(got[i] <= bound[i] * (1 + tolerance));
  return worse;
}

const char* const kSearchedSchemes[] = {"gguf:q4_0",
                                        "gguf:q4_1",
                                        "gguf:q8_0",
                                        "gguf:tq2_0",
                                        "gguf:q2_k",
                                        "gguf:q3_k",
                                        "gguf:q4_k",
                                        "gguf:iq4_nl",
                                        "gguf:iq4_xs",
                                        "mxfp4",
                                        "mxint8",
                                        "nvfp4",
                                        "nvfp4:transformer_engine block:4x16",
                                        "bitnet:half",
                                        "uint3 group:24",
                                        "uint2 offset tensor",
                                        "int3 column floor pytorch",
                                        "int4 per_group(0, 4) power_of_two",
                                        "uint4 channel tensorflow half_up",
                                        "int2 block:5x300 scale_type e4m3",
                                        "nf4 group:64 least_scale 0",
                                        "int12 group:32",
                                        "e4m3fn token scale_type bfloat16"};

TEST_CASE("a search is nowhere worse than the plain fit, and its parameters can be stored") {
  Rows x = random_rows(7, 512);
  x.row(1).setZero();
  x.row(2).setConstant(0.3F);
  x.row(3) *= 1e-3F;
  x.row(4).array() += 3;
  x(5, 3) = kNaN;
  x(5, 70) = -kInf;
  Floats importance = spread_importance(512);
  std::fill_n(importance.begin() + 64, 32, 0.0F);
  for (const char* text : kSearchedSchemes) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const QParams q = search_qparams(view_of(x), scheme, {importance});
    CHECK(QParams(scheme, q.scale(), q.zero_point(), q.tensor_scale()) == q);
    const Values found = errors_of(x, q, importance);
    const Values plain = errors_of(x, dynamic_qparams(view_of(x), scheme), importance);
    CHECK(count_worse(found, plain) == 0);
    CHECK(total(found) < total(plain));
  }
}

TEST_CASE("a search has the same bits on any instruction set, threads, layout and element type") {
  const Rows x = random_rows(80, 256).cast<Eigen::bfloat16>().cast<float>();
  const Eigen::MatrixXf by_columns = x;
  const Eigen::Matrix<Eigen::bfloat16, -1, -1, Eigen::RowMajor> narrow = x.cast<Eigen::bfloat16>();
  const Floats importance = spread_importance(256);
  for (const char* text : {"gguf:q4_0", "gguf:q4_k", "gguf:iq4_nl", "nvfp4 block:16x16", "uint4"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const SearchSettings search{importance, {1, 0.9F, 0.6F}};
    const QParams want = search_qparams(view_of(x), scheme, search);
    for_each_runner({1 << 20}, [&](const Options& options) {
      CHECK(search_qparams(view_of(x), scheme, search, options) == want);
    });
    CHECK(search_qparams(by_columns, scheme, search) == want);
    CHECK(search_qparams(narrow, scheme, search) == want);
    CHECK(search_qparams(x.cast<double>().eval(), scheme, search) == want);
  }
}

TEST_CASE("a search finds the best of its candidates as they are stored") {
  const Rows x = random_rows(9, 160);
  const Floats importance = spread_importance(160);
  const Floats ratios{1.2F, 0.95F, 0.8F, 0.7F, 0.5F};
  for (const std::string groups : {"group:32", "tensor", "block:2x50", "column"}) {
    INFO(groups);
    const Scheme scheme = parse_scheme("int3 scale_type e4m3 " + groups);
    const QParams wanted = dynamic_qparams(view_of(x), parse_scheme("int3 " + groups));
    const Values found =
        errors_of(x, search_qparams(view_of(x), scheme, {importance, ratios, false}), importance);
    Values least = errors_of(x, dynamic_qparams(view_of(x), scheme), importance);
    for (const float ratio : ratios) {
      Floats scales;
      for (const float scale : wanted.scale()) scales.push_back(scale * ratio);
      scales = fake_quant(scales, QParams(symmetric(float8_e4m3fn), 1.0F));
      const Values errors = errors_of(x, QParams(scheme, scales), importance);
      for (std::size_t i = 0; i < least.size(); ++i) least[i] = std::min(least[i], errors[i]);
    }
    CHECK(count_worse(found, least, 1e-4) == 0);
    CHECK(count_worse(least, found) == 0);
  }
}

TEST_CASE("a refit is the least-squares line through a candidate's levels") {
  // Under the plain fit the levels are 7, 3 and -2, or 15, 8 and 0 with an offset.
  const Floats x{7, 3.3F, -1.7F};
  const Floats importance{1, 4, 9};
  const QParams q = search_qparams(x, parse_scheme("int4"), {importance, {1}});
  CHECK(q.scale()[0] == Approx((49 + 4 * 9.9 + 9 * 3.4) / (49 + 4 * 9 + 9 * 4)));
  const QParams line = search_qparams(Floats{1, 2.2F, 4}, parse_scheme("uint2 offset"), {{}, {1}});
  CHECK(line.scale()[0] == Approx(23.0 / 7 * 0.3));
  CHECK(line.zero_point()[0] == Approx(2.4 - 4.0 / 3 * 23 / 7 * 0.3));
}

TEST_CASE("NVFP4's own candidates are as good as each E4M3 value near the plain one") {
  const Rows x = random_rows(16, 256);
  const Floats ones{1};
  const QParams plain = dynamic_qparams(view_of(x), nvfp4());
  const Values found = errors_of(x, search_qparams(view_of(x), nvfp4()), ones);
  const QParams unit(symmetric(float8_e4m3fn), 1.0F);
  for (int further = -2; further <= 6; ++further) {
    std::vector<int> codes;
    for (const int code : scale_codes(plain)) codes.push_back(std::min(code + further, 126));
    const QParams q(nvfp4(), dequantize(codes, unit), Floats(), plain.tensor_scale());
    CHECK(count_worse(found, errors_of(x, q, ones), 1e-4) == 0);
  }
}

TEST_CASE("a search leaves values that are already on their levels where they are") {
  for (const char* text : {"gguf:q4_0", "gguf:q8_0", "int4 group:8", "uint3 offset group:16"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const Rows x = dynamic_fake_quant(random_rows(16, 64), scheme).y;
    const Floats ones{1};
    CHECK(count_worse(errors_of(x, search_qparams(x, scheme), ones),
                      errors_of(x, dynamic_qparams(x, scheme), ones)) == 0);
  }
}

TEST_CASE("only the ratios of importances matter, and they may span several axes") {
  const Rows x = random_rows(6, 64);
  const Scheme scheme = parse_scheme("int3 channel");
  const Floats importance = spread_importance(64);
  const QParams want = search_qparams(x, scheme, {importance});
  CHECK(want != search_qparams(x, scheme));
  for (const double factor : {0x1p-900, 0x1p900}) {
    Values scaled = values_of(importance);
    for (double& value : scaled) value *= factor;
    CHECK(search_qparams(x, scheme, {scaled}) == want);
  }
  CHECK(search_qparams(x, scheme, {Floats(64)}) == search_qparams(x, scheme));
  CHECK(search_qparams(view(x.data(), {6, 4, 4, 4}), scheme, {importance}) == want);
  const Rows each = Eigen::Map<const Rows>(importance.data(), 1, 64).replicate(6, 1);
  CHECK(search_qparams(x, scheme, {each}) == want);
}

TEST_CASE("a search takes the ends of float, and tensors with one element or none") {
  for (const char* text : kSearchedSchemes) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    for (const float size : {3e38F, 1e-41F}) {
      const Rows x = random_rows(2, 256).cwiseMax(-1.0F).cwiseMin(1.0F) * size;
      const QParams q = search_qparams(view_of(x), scheme);
      CHECK(QParams(scheme, q.scale(), q.zero_point(), q.tensor_scale()) == q);
      CHECK(count_worse(errors_of(x, q, {1}), errors_of(x, dynamic_qparams(x, scheme), {1})) == 0);
    }
  }
  const float one = 3.5F;
  CHECK(search_qparams(view(&one, {}), parse_scheme("int4")).scale()[0] == 0.5F);
  CHECK(search_qparams(Rows(0, 32), parse_scheme("gguf:q4_0"), {Floats(32)}).scale().empty());
}

TEST_CASE("a search refuses importances and ratios that have no meaning") {
  const Rows x = random_rows(4, 8);
  const Scheme scheme = parse_scheme("int4");
  CHECK_REFUSED("an importance for each column, got 4", search_qparams(x, scheme, {Floats(4)}));
  CHECK_REFUSED("for each column, got 0", search_qparams(x, scheme, {Floats()}));
  CHECK_REFUSED("for each column, got 8x4", search_qparams(x, scheme, {random_rows(8, 4)}));
  CHECK_REFUSED("not negative, got -1", search_qparams(x, scheme, {Floats(8, -1)}));
  CHECK_REFUSED("must be finite", search_qparams(x, scheme, {Floats(8, kNaN)}));
  CHECK_REFUSED("positive unless the scales are signed", search_qparams(x, scheme, {{}, {-1}}));
  CHECK_REFUSED("got 0", search_qparams(x, parse_scheme("gguf:q4_0"), {{}, {0}}));
  CHECK_REFUSED("at most 256 ratios", search_qparams(x, scheme, {{}, Floats(257, 1)}));
}

}  // namespace
}  // namespace fakequant::test
