#include "fakequant/compat/pytorch.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fq = fakequant;
namespace pt = fq::compat::pytorch;
using namespace fq::test;

namespace {

/// Calls `replay(T())` with the element type of the case.
template <class Replay>
void with_element_type(const Case& c, Replay replay) {
  INFO(c.label());
  const std::string dtype = c.text("dtype");
  if (dtype == "float32") return replay(float());
  if (dtype == "float64") return replay(double());
  if (dtype == "float16") return replay(Eigen::half());
  REQUIRE(dtype == "bfloat16");
  replay(Eigen::bfloat16());
}

template <class T>
void check_masked(const Case& c, const pt::Masked<fq::NdArray<T>>& result) {
  check_same_bits(result.output, c.array<T>("y").values);
  check_same_bits(result.mask, c.array<int>("mask").values);
}

template <class Zero>
void replay_per_channel(const Case& c) {
  with_element_type(c, [&](auto element) {
    using T = decltype(element);
    const auto x = c.array<T>("x");
    const auto scale = c.array<float>("scale").values;
    const auto zero = c.array<Zero>("zero_point").values;
    const auto axis = static_cast<int>(c.integer("axis"));
    const auto low = c.integer("quant_min");
    const auto high = c.integer("quant_max");
    check_same_bits(pt::fake_quantize_per_channel_affine(x.view(), scale, zero, axis, low, high),
                    c.array<T>("y").values);
    const auto result =
        pt::fake_quantize_per_channel_affine_cachemask(x.view(), scale, zero, axis, low, high);
    check_masked(c, result);
    check_same_values(pt::fake_quantize_per_channel_affine_cachemask_backward(
                          c.array<T>("dy").view(), result.mask),
                      c.array<T>("dx").values);
  });
}

/// `backward(dy)` gives the gradients. Where PyTorch's backward contradicts its forward the
/// recorded dy is 0, so the forward's mask is compared as well.
template <class Backward>
void check_learnable_backward(const Case& c, Backward backward) {
  auto dy = c.array<float>("dy");
  const auto gradients = backward(dy.view());
  check_same_values(gradients.x, c.array<float>("dx").values);
  check_sums(gradients.scale, c.array<float>("dscale").values,
             c.array<double>("scale_terms").values);
  check_sums(gradients.zero_point, c.array<float>("dzero_point").values,
             c.array<double>("zero_point_terms").values);
  std::fill(dy.values.begin(), dy.values.end(), 1.0F);
  check_same_bits(backward(dy.view()).x, c.array<float>("mask").values);
}

template <class Quantized>
void check_quantized(const Case& c, const Quantized& q) {
  check_same_bits(q.codes, c.array<double>("codes").values);
  check_same_bits(pt::dequantize(q), c.array<float>("y").values);
}

}  // namespace

TEST_CASE("pytorch: per-tensor affine has PyTorch's values, mask and gradient") {
  for_each_instruction_set([] {
    for (const Case& c : cases("pytorch", "per_tensor_affine")) {
      with_element_type(c, [&](auto element) {
        using T = decltype(element);
        const auto x = c.array<T>("x");
        const auto scale = c.real("scale");
        const auto zero = c.integer("zero_point");
        const auto low = c.integer("quant_min");
        const auto high = c.integer("quant_max");
        check_same_bits(pt::fake_quantize_per_tensor_affine(x.view(), scale, zero, low, high),
                        c.array<T>("y").values);
        const auto result =
            pt::fake_quantize_per_tensor_affine_cachemask(x.view(), scale, zero, low, high);
        check_masked(c, result);
        const auto dy = c.array<T>("dy");
        check_same_values(
            pt::fake_quantize_per_tensor_affine_cachemask_backward(dy.view(), result.mask),
            c.array<T>("dx").values);

        const fq::QParams q(pt::scheme({low, high}), {static_cast<float>(scale)},
                            {static_cast<float>(zero)});
        check_same_values(fq::fake_quant_backward(dy.view(), x.view(), q), c.array<T>("dx").values);
      });
    }
  });
}

TEST_CASE("pytorch: per-channel affine has PyTorch's values, mask and gradient") {
  for_each_instruction_set([] {
    for (const Case& c : cases("pytorch", "per_channel_affine"))
      replay_per_channel<std::int32_t>(c);
    for (const Case& c : cases("pytorch", "per_channel_affine_float")) replay_per_channel<float>(c);
  });
}

TEST_CASE("pytorch: the learnable pair has PyTorch's values and gradients") {
  for_each_instruction_set([] {
    for (const char* op : {"learnable_per_tensor", "learnable_per_channel"}) {
      for (const Case& c : cases("pytorch", op)) {
        INFO(c.label());
        const auto x = c.array<float>("x");
        const auto scale = c.array<float>("scale").values;
        const auto zero = c.array<float>("zero_point").values;
        const auto axis = static_cast<int>(c.integer("axis"));
        const auto low = c.integer("quant_min");
        const auto high = c.integer("quant_max");
        const double factor = c.real("grad_factor");
        const bool per_tensor = scale.size() == 1;
        check_same_bits(per_tensor ? pt::fake_quantize_learnable_per_tensor_affine(x.view(), scale,
                                                                                   zero, low, high)
                                   : pt::fake_quantize_learnable_per_channel_affine(
                                         x.view(), scale, zero, axis, low, high),
                        c.array<float>("y").values);
        check_learnable_backward(c, [&](const fq::AnyView& dy) {
          return per_tensor ? pt::fake_quantize_learnable_per_tensor_affine_backward(
                                  dy, x.view(), scale, zero, low, high, factor)
                            : pt::fake_quantize_learnable_per_channel_affine_backward(
                                  dy, x.view(), scale, zero, axis, low, high, factor);
        });
      }
    }
  });
}

TEST_CASE("pytorch: quantized tensors have PyTorch's codes and values") {
  for_each_instruction_set([] {
    using pt::DType;
    for (const Case& c : cases("pytorch", "quantize_per_tensor")) {
      INFO(c.label());
      const auto x = c.array<float>("x");
      const auto scale = c.real("scale");
      const auto zero = c.integer("zero_point");
      if (c.text("dtype") == "quint8") {
        check_quantized(c, pt::quantize_per_tensor<DType::quint8>(x.view(), scale, zero));
      } else if (c.text("dtype") == "qint8") {
        check_quantized(c, pt::quantize_per_tensor<DType::qint8>(x.view(), scale, zero));
      } else {
        check_quantized(c, pt::quantize_per_tensor<DType::qint32>(x.view(), scale, zero));
      }
    }
    for (const Case& c : cases("pytorch", "quantize_per_channel")) {
      INFO(c.label());
      const auto x = c.array<float>("x");
      const auto scale = c.array<double>("scale").values;
      const auto zero = c.array<std::int64_t>("zero_point").values;
      const auto axis = static_cast<int>(c.integer("axis"));
      if (c.text("dtype") == "quint8") {
        check_quantized(c, pt::quantize_per_channel<DType::quint8>(x.view(), scale, zero, axis));
      } else {
        check_quantized(c, pt::quantize_per_channel<DType::qint8>(x.view(), scale, zero, axis));
      }
    }
  });
}

TEST_CASE("pytorch: NaN stays NaN and large values saturate, per channel too") {
  const Floats x{kNaN, kInf, -kInf, 1e30F};
  const Floats want{kNaN, 7, -8, 7};
  check_same_bits(pt::fake_quantize_per_tensor_affine(x, 1, 0, -8, 7), want);
  const auto result = pt::fake_quantize_per_channel_affine_cachemask(
      fq::view(x.data(), {1, 4}), Floats{1}, std::vector<int>{0}, 0, -8, 7);
  check_same_bits(result.output, want);
  check_same_bits(result.mask, Floats{0, 0, 0, 0});
  check_same_bits(pt::fake_quantize_per_tensor_affine_cachemask_backward(x, Floats{0, 0, 0, 0}),
                  Floats{0, 0, 0, 0});
}

TEST_CASE("pytorch: the learnable backward agrees with its forward") {
  const Floats one{1};
  // 6.5 rounds to 6, which with z = 1 is the highest level.
  CHECK(
      pt::fake_quantize_learnable_per_tensor_affine_backward(one, Floats{6.5F}, one, one, 0, 7).x ==
      one);
  // The highest level is 10 steps above z = -3.
  CHECK(pt::fake_quantize_learnable_per_tensor_affine_backward(one, Floats{100}, one, Floats{-3},
                                                               -8, 7)
            .scale == Floats{10});
}

TEST_CASE("pytorch: the ops refuse bad arguments") {
  const Floats x{1, 2};
  CHECK_THROWS_WITH(pt::fake_quantize_per_tensor_affine(x, 1, 16, 0, 15),
                    ContainsSubstring("[0,15], got 16"));
  CHECK_THROWS_WITH(pt::fake_quantize_per_tensor_affine(x, 0, 0, 0, 15),
                    ContainsSubstring("positive"));
  CHECK_THROWS_WITH(pt::fake_quantize_per_tensor_affine(x, 1, 0, 15, 0),
                    ContainsSubstring("qmin < qmax"));
  CHECK_THROWS_WITH(
      pt::fake_quantize_per_channel_affine(x, Floats{1}, std::vector<int>{0}, 0, 0, 15),
      ContainsSubstring("needs 2 scales"));
  CHECK_THROWS_WITH(pt::fake_quantize_per_tensor_affine_cachemask_backward(x, Floats{1}),
                    ContainsSubstring("shape of grad"));
}
