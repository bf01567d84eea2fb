// FakeQuantize: its switches, contexts, noise and state.
#include "fakequant/quantizers/fake_quantize.hpp"

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// Its step is a seventh of the largest magnitude of the last batch in training.
struct Following {
  FakeQuantize<> quantizer{MovingAverageObserver(symmetric(qint4), 0)};
  Context context;
  const Floats narrow{-7, 2.25F};
  const Floats wide{-28, 9};
  const Floats dy{3, 5};
};

TEST_CASE_METHOD(Following, "a quantizer starts in training, and observes before it quantizes") {
  CHECK((quantizer.is_training() && quantizer.is_observing() && quantizer.is_quantizing()));
  CHECK_FALSE(quantizer.ready());
  CHECK(quantizer.forward(narrow) == Floats{-7, 2});
  CHECK(quantizer.forward(wide, context) == Floats{-28, 8});
  CHECK(context.qparams() == QParams(symmetric(qint4), {4}));
  CHECK(quantizer.qparams() == context.qparams());
  CHECK(quantizer.backward(dy, wide, context, Options()) == dy);
  CHECK_NOTHROW(quantizer.backward(dy, wide, context, {}));
}

TEST_CASE_METHOD(Following, "evaluation moves nothing") {
  quantizer.forward(narrow);
  quantizer.eval();
  const State before = quantizer.state();
  CHECK(quantizer.forward(wide) == Floats{-8, 7});
  CHECK(quantizer.state() == before);
  quantizer.train();
  CHECK(quantizer.forward(wide) == Floats{-28, 8});
}

TEST_CASE_METHOD(Following, "observing and quantizing switch separately") {
  quantizer.set_quantizing(false);
  CHECK(quantizer.forward(narrow, context) == narrow);
  CHECK_FALSE(context.quantized());
  CHECK(quantizer.backward(dy, wide, context) == dy);

  quantizer.set_quantizing(true);
  quantizer.set_observing(false);
  CHECK(quantizer.forward(wide, context) == Floats{-8, 7});
  CHECK(quantizer.backward(dy, wide, context) == Floats{0, 0});
  Options identity;
  identity.ste = Ste::identity;
  CHECK(quantizer.backward(dy, wide, context, identity) == dy);
}

TEST_CASE_METHOD(Following, "backward and replay belong to their forward, whatever ran since") {
  Context second;
  const Floats y = quantizer.forward(wide, context);
  quantizer.forward(narrow, second);
  quantizer.set_quantizing(false);
  const State before = quantizer.state();
  Floats again(2);
  quantizer.replay(wide, context, again);
  CHECK(again == y);
  Floats dx(2);
  quantizer.backward(dy, narrow, second, dx);
  quantizer.backward(dy, wide, context, add_to(dx));
  CHECK(dx == Floats{6, 10});
  CHECK(quantizer.state() == before);
}

TEST_CASE_METHOD(Following,
                 "an empty tensor, or a first one with no finite value, passes through") {
  CHECK(quantizer.forward(Floats(), context).empty());
  CHECK(quantizer.backward(Floats(), Floats(), context).empty());
  CHECK(quantizer.forward(Floats{kInf}) == Floats{kInf});
  CHECK_FALSE(quantizer.ready());
}

TEST_CASE_METHOD(Following, "misuse of a quantizer is refused, and changes nothing") {
  Floats y{9, 9};
  Floats three(3);
  CHECK_MISUSE("no forward has filled this context", quantizer.backward(dy, wide, context, y));
  quantizer.eval();
  CHECK_MISUSE("before it has observed", quantizer.forward(wide, y));
  quantizer.train();
  quantizer.forward(narrow, context);
  const State before = quantizer.state();
  CHECK_REFUSED("FakeQuantize: y must have the shape of x",
                quantizer.forward(wide, three, context));
  CHECK_REFUSED("the context is that of a 2 tensor, got 3",
                quantizer.replay(three, context, three));
  CHECK_REFUSED("dy must have the shape of x", quantizer.backward(three, narrow, context, y));
  CHECK(quantizer.state() == before);
  CHECK(context.qparams().scale()[0] == 1);
  CHECK(y == Floats{9, 9});
}

TEST_CASE("the presets are per-channel symmetric weights and per-tensor affine activations") {
  auto weights = weight_fake_quantize(qint4);
  weights.forward(NdArray<float>({2, 2}, {70, 1, 2, 70}));
  weights.forward(NdArray<float>({2, 2}, {7, 1, 2, -14}));
  CHECK(weights.qparams() == QParams(symmetric(qint4, per_channel(0)), {1, 2}));
  CHECK(weight_fake_quantize().scheme().format == qint8);

  auto activations = activation_fake_quantize();
  activations.forward(Floats{-5, 150});
  activations.forward(Floats{-5, 1150});
  CHECK(activations.qparams() == QParams(affine(quint8), {1}, {5}));
  CHECK(activation_fake_quantize(float8_e4m3fn).scheme() == symmetric(float8_e4m3fn));
}

TEST_CASE("a stochastic quantizer has fresh noise each step, and its context keeps that noise") {
  Scheme scheme = symmetric(qint2);
  scheme.rounding = Rounding::stochastic;
  FakeQuantize quantizer(scheme);
  quantizer.observer().observe(Floats{1});
  quantizer.set_observing(false);
  const Floats x = Dice(11).normals(300);
  const Floats dy(300, 1);
  CHECK_MISUSE("needs set_noise", quantizer.forward(x));

  quantizer.set_noise({4, 2});
  Context context;
  const Floats y = quantizer.forward(x, context);
  CHECK(quantizer.forward(x) != y);
  Options first;
  first.noise = Noise{4, 2, 0};
  CHECK(y == fake_quant(x, quantizer.qparams(), first));
  CHECK(quantizer.backward(dy, x, context) ==
        fake_quant_backward(dy, x, quantizer.qparams(), first));
  Floats again(300);
  quantizer.replay(x, context, again);
  CHECK(again == y);

  FakeQuantize resumed(scheme);
  resumed.load_state(quantizer.state());
  CHECK(resumed.forward(x) == quantizer.forward(x));
  quantizer.eval();
  quantizer.forward(x);
  CHECK(quantizer.noise()->step == 3);
}

TEST_CASE("a fresh quantizer adopts a state; one of another size refuses it, unchanged") {
  auto saved = weight_fake_quantize();
  saved.forward(Floats{1, 2, 3, 4, 5, 6});
  saved.eval();
  saved.set_observing(false);
  auto fresh = weight_fake_quantize();
  fresh.load_state(saved.state());
  CHECK(fresh.qparams() == saved.qparams());
  CHECK_FALSE((fresh.is_training() || fresh.is_observing()));

  auto sized = weight_fake_quantize();
  sized.forward(Floats(4, 1));
  const State before = sized.state();
  CHECK_REFUSED("grid of 4 groups, which cannot become 6", sized.load_state(saved.state()));
  CHECK_REFUSED("grid of 4 groups, which cannot become 6", sized.forward(Floats(6)));
  CHECK(sized.state() == before);
}

/// A user's observer, with no more than FakeQuantize asks for: the step is the first element.
struct FirstElementObserver {
  float step = 0;

  Scheme scheme() const { return symmetric(qint4); }
  template <class T>
  void observe(View<const T> x, const Options& /*options*/) {
    step = static_cast<float>(*x.data());
  }
  bool ready() const { return step > 0; }
  QParams qparams() const { return {scheme(), {step}}; }
};

TEST_CASE_METHOD(Following, "a context belongs to the quantizer that filled it") {
  quantizer.forward(narrow, context);
  const FakeQuantize<> copy = quantizer;
  CHECK_MISUSE("another quantizer filled this context", copy.backward(dy, narrow, context));

  quantizer.load_state(copy.state());
  const FakeQuantize<> moved = std::move(quantizer);
  CHECK(moved.backward(dy, narrow, context) == dy);
}

TEST_CASE("a state that does not load says why") {
  FakeQuantize<> quantizer(symmetric(qint4));
  Scheme floored = symmetric(qint4);
  floored.rounding = Rounding::floor;
  const auto load = [&](const Scheme& other) {
    quantizer.load_state(FakeQuantize<>(other).state());
  };
  CHECK_REFUSED("the state is empty",
                quantizer.load_state(extract_state(quantizer.state(), "typo")));
  CHECK_REFUSED("its rounding differs", load(floored));
  CHECK_REFUSED("its format differs", load(symmetric(qint8)));
  CHECK_REFUSED("its granularity differs", load(symmetric(qint4, per_token())));
}

TEST_CASE("an observer of the user's own plugs in") {
  FakeQuantize quantizer{FirstElementObserver()};
  Context context;
  const Eigen::Vector3d x(0.5, 1.3, 9);
  CHECK(values_of(quantizer.forward(x, context)) == Values{0.5, 1.5, 3.5});
  CHECK(values_of(quantizer.backward(x, x, context)) == Values{0.5, 1.3, 0});
}

}  // namespace
}  // namespace fakequant::test
