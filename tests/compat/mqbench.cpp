#include "fakequant/compat/mqbench.hpp"

#include "compat/pytorch_settings.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fq = fakequant;
namespace mq = fq::compat::mqbench;
using namespace fq::test;

namespace {

mq::ObserverArgs arguments_of(const Case& c) {
  mq::ObserverArgs args{dtype_named(c.text("dtype")), qscheme_named(c.text("qscheme"))};
  args.quant_min = c.integer("quant_min");
  args.quant_max = c.integer("quant_max");
  args.pot_scale = c.flag("pot_scale");
  if (c.has("ch_axis")) args.ch_axis = static_cast<int>(c.integer("ch_axis"));
  return args;
}

/// Each dx is a single term, so it is within 1e-5 of itself, and 0 exactly where MQBench's is.
template <class Got>
void check_soft_gradient(const Got& got, const Floats& want) {
  check_sums(got, want, want);
}

void check_qparams(const Case& c, std::int64_t step, const fq::QParams& q) {
  check_same_bits(q.scale(), at_step(c, "scale", step));
  check_same_values(q.zero_point(), at_step(c, "zero_point", step));
}

template <class Module>
void reload(Module& module, const Module& fresh) {
  const fq::State saved = module.state();
  module = fresh;
  module.load_state(saved);
}

template <class Observer>
void replay_dsq_module(const Case& c) {
  INFO(c.label());
  const mq::DSQFakeQuantize fresh{Observer(arguments_of(c))};
  auto module = fresh;
  const auto x = c.array<float>("x");
  for (std::int64_t step = 0; step < x.shape[0]; ++step) {
    INFO("step " << step);
    if (at_step(c, "training", step)[0] != 0) {
      module.train();
    } else {
      module.eval();
    }
    module.enable_fake_quant(at_step(c, "fake_quant_on", step)[0] != 0);
    reload(module, fresh);
    const auto batch = x.step(step);
    fq::Context context;
    check_same_bits(module.forward(batch.view(), context), at_step(c, "y", step));
    check_soft_gradient(
        module.backward(c.array<float>("dy").step(step).view(), batch.view(), context),
        at_step(c, "dx", step));
    check_qparams(c, step, module.calculate_qparams());
  }
}

}  // namespace

TEST_CASE("mqbench: per-tensor DSQ has MQBench's values and gradient") {
  for_each_instruction_set([] {
    for (const Case& c : cases("mqbench", "dsq_per_tensor")) {
      INFO(c.label());
      const Floats x = c.array<float>("x").values;
      const float scale = c.array<float>("scale").values[0];
      const int zero = c.array<int>("zero_point").values[0];
      const auto low = c.integer("quant_min");
      const auto high = c.integer("quant_max");
      check_same_bits(mq::dsq_function_per_tensor(x, scale, zero, low, high, c.real("alpha")),
                      c.array<float>("y").values);
      check_soft_gradient(
          mq::dsq_function_per_tensor_backward(c.array<float>("dy").values, x, scale, zero, low,
                                               high, c.real("alpha")),
          c.array<float>("dx").values);
    }
  });
}

TEST_CASE("mqbench: per-channel DSQ has MQBench's values and gradient") {
  for_each_instruction_set([] {
    for (const Case& c : cases("mqbench", "dsq_per_channel")) {
      INFO(c.label());
      const auto x = c.array<float>("x");
      const auto scale = c.array<float>("scale").values;
      const auto zero = c.array<int>("zero_point").values;
      const auto low = c.integer("quant_min");
      const auto high = c.integer("quant_max");
      const auto axis = static_cast<int>(c.integer("ch_axis"));
      check_same_bits(
          mq::dsq_function_per_channel(x.view(), scale, zero, low, high, axis, c.real("alpha")),
          c.array<float>("y").values);
      check_soft_gradient(
          mq::dsq_function_per_channel_backward(c.array<float>("dy").view(), x.view(), scale, zero,
                                                low, high, axis, c.real("alpha")),
          c.array<float>("dx").values);
    }
  });
}

TEST_CASE("mqbench: DSQFakeQuantize observes only in training") {
  for_each_instruction_set([] {
    for (const Case& c : cases("mqbench", "dsq_min_max")) replay_dsq_module<mq::MinMaxObserver>(c);
    for (const Case& c : cases("mqbench", "dsq_ema_min_max"))
      replay_dsq_module<mq::EMAMinMaxObserver>(c);
  });
}

TEST_CASE("mqbench: PACTFakeQuantize has MQBench's values and gradients") {
  for_each_instruction_set([] {
    for (const Case& c : cases("mqbench", "pact")) {
      INFO(c.label());
      const mq::PACTFakeQuantize fresh(arguments_of(c));
      auto module = fresh;
      for (std::int64_t step = 0; step < c.array<float>("x").shape[0]; ++step) {
        INFO("step " << step);
        if (step > 0) {
          module.alpha = at_step(c, "alpha", step)[0];
          module.n_alpha = at_step(c, "n_alpha", step)[0];
        }
        module.enable_observer(at_step(c, "observer_on", step)[0] != 0);
        module.enable_fake_quant(at_step(c, "fake_quant_on", step)[0] != 0);
        reload(module, fresh);
        const Floats x = at_step(c, "x", step);
        mq::PactContext context;
        check_same_bits(module.forward(x, context), at_step(c, "y", step));
        check_qparams(c, step, module.calculate_qparams());

        Floats dx(x.size());
        const mq::AlphaGradients gradients =
            module.backward(at_step(c, "dy", step), x, context, dx);
        check_same_values(dx, at_step(c, "dx", step));
        check_sums(Floats{gradients.alpha}, at_step(c, "dalpha", step),
                   at_step(c, "alpha_terms", step));
        check_sums(Floats{gradients.n_alpha}, at_step(c, "dn_alpha", step),
                   at_step(c, "n_alpha_terms", step));
      }
    }
  });
}

TEST_CASE("mqbench: a given range is not reduced") {
  CHECK(mq::MinMaxObserver({mq::DType::quint8, mq::QScheme::per_tensor_affine, true}).quant_max() ==
        127);
  CHECK(mq::MinMaxObserver({mq::DType::quint8, mq::QScheme::per_tensor_affine, true, 0, 15})
            .quant_max() == 15);
}

TEST_CASE("mqbench: bad arguments are refused, and change nothing") {
  const Floats x{-1, 2};
  CHECK_THROWS_WITH(mq::dsq_function_per_tensor(x, 1, 0, -8, 7, 1), ContainsSubstring("alpha"));
  CHECK_THROWS_WITH(mq::DSQFakeQuantize(mq::MinMaxObserver(), 0), ContainsSubstring("alpha"));
  mq::ObserverArgs channels{mq::DType::qint8, mq::QScheme::per_channel_symmetric};
  CHECK_THROWS_WITH(mq::MinMaxObserver(channels), ContainsSubstring("ch_axis"));
  channels.ch_axis = 0;
  CHECK_THROWS_WITH(mq::PACTFakeQuantize(channels), ContainsSubstring("per-tensor"));

  mq::PACTFakeQuantize pact;
  mq::PactContext context;
  Floats y{9, 9};
  CHECK_THROWS_AS(pact.backward(x, x, context, y), std::logic_error);
  pact.alpha = -1;
  const fq::State before = pact.state();
  CHECK_THROWS_WITH(pact.forward(x, y, context), ContainsSubstring("alpha >= 0"));
  CHECK(y == Floats{9, 9});
  CHECK(pact.state() == before);
}
