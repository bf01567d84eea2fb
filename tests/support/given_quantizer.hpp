// A quantizer whose parameters a test chooses.
#pragma once

#include <utility>

#include <fakequant/fakequant.hpp>

namespace fakequant::test {

struct GivenParams {
  QParams q;

  const Scheme& scheme() const { return q.scheme(); }
  void observe(const View<const float>& /*x*/, const Options& /*options*/) {}
  static bool ready() { return true; }
  QParams qparams() const { return q; }
};

inline FakeQuantize<GivenParams> quantizer_with(QParams q) {
  return FakeQuantize<GivenParams>(GivenParams{std::move(q)});
}

/// The context of a forward with these parameters, which must have one scale.
inline Context context_with(const QParams& q) {
  Context context;
  quantizer_with(q).forward(std::vector<float>{0}, context);
  return context;
}

}  // namespace fakequant::test
