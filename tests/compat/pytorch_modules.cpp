#include "compat/pytorch_settings.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fq = fakequant;
namespace pt = fq::compat::pytorch;
using namespace fq::test;
using pt::DType;
using pt::QScheme;

namespace {

pt::ObserverArgs observer_arguments_of(const Case& c) {
  pt::ObserverArgs args;
  if (c.has("dtype")) args.dtype = dtype_named(c.text("dtype"));
  if (c.has("qscheme")) args.qscheme = qscheme_named(c.text("qscheme"));
  if (c.has("reduce_range")) args.reduce_range = c.flag("reduce_range");
  if (c.has("quant_min")) args.quant_min = c.integer("quant_min");
  if (c.has("quant_max")) args.quant_max = c.integer("quant_max");
  if (c.has("eps")) args.eps = static_cast<float>(c.real("eps"));
  if (c.has("ch_axis")) args.ch_axis = static_cast<int>(c.integer("ch_axis"));
  if (c.has("averaging_constant")) args.averaging_constant = c.real("averaging_constant");
  return args;
}

bool is_per_channel(const Case& c) { return c.array<float>("min_val").values.size() > 1; }

/// Trains as the record did. Before each step the module is replaced by a fresh one with its state.
template <class Module>
void replay(const Case& c, const Module& fresh) {
  INFO(c.label());
  const auto x = c.array<float>("x");
  Module module = fresh;
  for (std::int64_t step = 0; step < x.shape[0]; ++step) {
    INFO("step " << step);
    module.enable_observer(at_step(c, "observer_on", step)[0] != 0);
    module.enable_fake_quant(at_step(c, "fake_quant_on", step)[0] != 0);
    const fq::State saved = module.state();
    module = fresh;
    module.load_state(saved);

    const auto batch = x.step(step);
    fq::Context context;
    check_same_bits(module.forward(batch.view(), context), at_step(c, "y", step));
    check_same_values(
        module.backward(c.array<float>("dy").step(step).view(), batch.view(), context),
        at_step(c, "dx", step));
    if (!module.fake_quant_enabled()) continue;
    check_same_bits(context.qparams().scale(), at_step(c, "scale", step));
    check_same_values(context.qparams().zero_point(), at_step(c, "zero_point", step));
  }
  check_same_values(module.activation_post_process().min_val(), at_step(c, "min_val", 0));
  check_same_values(module.activation_post_process().max_val(), at_step(c, "max_val", 0));
  const fq::QParams q = module.calculate_qparams();
  check_same_bits(q.scale(), at_step(c, "final_scale", 0));
  check_same_values(q.zero_point(), at_step(c, "final_zero_point", 0));
}

template <class PerTensor, class PerChannel>
void replay_observers(const char* op) {
  for (const Case& c : cases("pytorch_modules", op)) {
    if (is_per_channel(c)) {
      replay(c, pt::FakeQuantize<PerChannel>(observer_arguments_of(c)));
    } else {
      replay(c, pt::FakeQuantize<PerTensor>(observer_arguments_of(c)));
    }
  }
}

pt::ObserverArgs with_range(DType dtype, std::int64_t low, std::int64_t high) {
  return {dtype, QScheme::per_tensor_affine, false, low, high};
}

}  // namespace

TEST_CASE("pytorch: FakeQuantize trains as PyTorch's does, with each observer") {
  for_each_instruction_set([] {
    replay_observers<pt::MinMaxObserver, pt::PerChannelMinMaxObserver>("min_max");
    replay_observers<pt::MovingAverageMinMaxObserver, pt::MovingAveragePerChannelMinMaxObserver>(
        "moving_average");
  });
}

TEST_CASE("pytorch: the presets are PyTorch's") {
  for_each_instruction_set([] {
    std::map<std::string, Case> presets;
    for (const char* op : {"preset", "fused_preset"}) {
      for (const Case& c : cases("pytorch_modules", op)) presets[c.text("name")] = c;
    }
    replay(presets.at("default_fake_quant"), pt::default_fake_quant());
    replay(presets.at("default_weight_fake_quant"), pt::default_weight_fake_quant());
    replay(presets.at("default_per_channel_weight_fake_quant"),
           pt::default_per_channel_weight_fake_quant());
    replay(presets.at("default_embedding_fake_quant"), pt::default_embedding_fake_quant());
    replay(presets.at("default_fused_act_fake_quant"), pt::default_fused_act_fake_quant());
    replay(presets.at("default_fused_wt_fake_quant"), pt::default_fused_wt_fake_quant());
    replay(presets.at("default_fused_per_channel_wt_fake_quant"),
           pt::default_fused_per_channel_wt_fake_quant());
  });
}

TEST_CASE("pytorch: the fused module and the fused op train as PyTorch's do") {
  for_each_instruction_set([] {
    for (const Case& c : cases("pytorch_modules", "fused")) {
      const pt::ObserverArgs args = observer_arguments_of(c);
      replay(c, pt::FusedMovingAvgObsFakeQuantize(args));

      INFO(c.label());
      const std::size_t channels = c.array<float>("min_val").values.size();
      Floats least(channels, kInf);
      Floats most(channels, -kInf);
      Floats scale(channels, 1);
      std::vector<std::int32_t> zero_point(channels);
      const bool symmetric = args.qscheme == QScheme::per_tensor_symmetric ||
                             args.qscheme == QScheme::per_channel_symmetric;
      const auto x = c.array<float>("x");
      for (std::int64_t step = 0; step < x.shape[0]; ++step) {
        const auto result = pt::fused_moving_avg_obs_fake_quant(
            x.step(step).view(), at_step(c, "observer_on", step)[0] != 0,
            at_step(c, "fake_quant_on", step)[0] != 0, least, most, scale, zero_point,
            args.averaging_constant, *args.quant_min, *args.quant_max, 0, is_per_channel(c),
            symmetric);
        check_same_bits(result.output, at_step(c, "y", step));
        check_same_values(pt::fake_quantize_per_tensor_affine_cachemask_backward(
                              c.array<float>("dy").step(step).view(), result.mask),
                          at_step(c, "dx", step));
        check_same_bits(scale, at_step(c, "scale", step));
        check_same_bits(zero_point, at_step(c, "zero_point", step));
      }
      check_same_values(least, at_step(c, "min_val", 0));
      check_same_values(most, at_step(c, "max_val", 0));
    }
  });
}

TEST_CASE("pytorch: the fused op checks its arrays before it changes one") {
  Floats least{kInf, kInf};
  Floats most{-kInf, -kInf};
  Floats scale{1};
  std::vector<std::int32_t> zero_point{0, 0};
  CHECK_THROWS_WITH(pt::fused_moving_avg_obs_fake_quant(Floats{1, 2}, true, true, least, most,
                                                        scale, zero_point, 0.01, 0, 255, 0, true),
                    ContainsSubstring("needs 2 scales, got 1"));
  CHECK(least == Floats{kInf, kInf});
}

TEST_CASE("pytorch: FakeQuantize checks its dtype and range") {
  using Module = pt::FakeQuantize<>;
  CHECK_THROWS_WITH(Module(with_range(DType::quint8, 7, 0)),
                    ContainsSubstring("less than quant_max"));
  CHECK_THROWS_WITH(Module(with_range(DType::quint8, -1, 255)),
                    ContainsSubstring("out of the dtype's bounds"));
  CHECK_THROWS_WITH(Module(with_range(DType::qint8, -128, 128)),
                    ContainsSubstring("out of the dtype's bounds"));
  CHECK_THROWS_WITH(Module(with_range(DType::quint8, 1, 255)), ContainsSubstring("include 0"));
  CHECK_THROWS_WITH(Module(pt::ObserverArgs{DType::qint32}), ContainsSubstring("symmetric"));
  CHECK_THROWS_WITH(Module(pt::ObserverArgs{DType::quint8, QScheme::per_tensor_symmetric, true}),
                    ContainsSubstring("cannot reduce"));
  CHECK_THROWS_WITH(Module(pt::ObserverArgs{DType::quint8, QScheme::per_channel_affine}),
                    ContainsSubstring("per-tensor qscheme"));
  CHECK_THROWS_WITH(pt::FusedMovingAvgObsFakeQuantize(pt::ObserverArgs{DType::qint8}),
                    ContainsSubstring("out of the dtype's bounds"));
}

TEST_CASE("pytorch: before it has observed, FakeQuantize has a scale of 1 and a zero point of 0") {
  auto module = pt::default_fake_quant();
  module.disable_observer();
  CHECK(module.forward(Floats{-1, 2.4F, 300}) == Floats{0, 2, 127});
  module.disable_fake_quant();
  CHECK(module.forward(Floats{-1, 2.4F, 300}) == Floats{-1, 2.4F, 300});
}

TEST_CASE("pytorch: observers skip what is not finite, and survive the widest range") {
  pt::MovingAverageMinMaxObserver observer;
  observer.observe(Floats{});
  observer.observe(Floats{kNaN});
  observer.observe(Floats{-1, kInf, 2});
  check_same_bits(observer.min_val(), Floats{-1});
  check_same_bits(observer.max_val(), Floats{2});

  pt::FakeQuantize<> module;
  module.forward(Floats{-FLT_MAX, FLT_MAX});
  for (const float y : module.forward(Floats{-FLT_MAX, -FLT_MAX})) CHECK(std::isfinite(y));
}

TEST_CASE("pytorch: a module refuses a state or a tensor that is not its own, and is unchanged") {
  auto module = pt::default_per_channel_weight_fake_quant();
  auto wider = module;
  module.forward(Floats{1, 2});
  wider.forward(Floats{1, 2, 3});
  const fq::State before = module.state();
  CHECK_THROWS_WITH(module.load_state(wider.state()), ContainsSubstring("2 channels"));
  CHECK_THROWS_WITH(module.forward(Floats{1, 2, 3}), ContainsSubstring("2 channels"));
  fq::State reversed = before;
  reversed["observer.min_val"] = Floats{5, 5};
  CHECK_THROWS_WITH(module.load_state(reversed), ContainsSubstring("has the range [5, 1]"));
  const pt::FakeQuantize<pt::MovingAveragePerChannelMinMaxObserver> affine(
      pt::ObserverArgs{DType::qint8});
  CHECK_THROWS_WITH(module.load_state(affine.state()), ContainsSubstring("other arguments"));
  CHECK(module.state() == before);
}
