// Files built with different -march run their own code, and objects pass between them.
#include "mixed_march.hpp"

#include <cmath>

#include "expect.hpp"

namespace fq = fakequant;

int main() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 77;

  const avx2::Op ours = fq::fake_quant<avx2::Floats>;
  expect(ours != avx2::fake_quant(), "the linker kept a fake_quant for each file");

  const fq::Scheme scheme = fq::affine(fq::quint4);
  fq::MinMaxObserver observer(scheme);
  observer.observe(avx2::Floats{-1.5F, 2});
  const fq::QParams q = avx2::merged(observer, avx2::observed(scheme, {-1, 6}));
  expect(q.scale()[0] == 0.5F && q.zero_point()[0] == 3, "both files' ranges merge to -1.5..6");

  avx2::Floats x;
  avx2::Floats expected;
  for (int eighths = -100; eighths <= 100; ++eighths) {
    x.push_back(static_cast<float>(eighths) / 8);
    expected.push_back(std::fmin(std::fmax(std::nearbyint(x.back() * 2), -3.0F), 12.0F) / 2);
  }
  for (const avx2::Op op : {ours, avx2::fake_quant()}) {
    avx2::Floats y(x.size());
    op(x, q, y, {});
    expect(y == expected, "fake_quant follows its definition");
  }

  StepQuantizer own({fq::symmetric(fq::qint4), {}});
  fq::Context context;
  const avx2::Floats w{1.125F, -2};
  const avx2::Floats halves{0.5625F, -1};
  expect(own.forward(w, context) == avx2::Floats{1, -2}, "a user's estimator starts at its step");
  expect(own.backward(w, w, context) == halves && avx2::backward(own, w, context) == halves,
         "each file runs that estimator's backward");
  expect(own.parameters()[0].gradients[0] == 2 * (1.125F * 2 + 2 * 4), "both add to its gradient");
}
