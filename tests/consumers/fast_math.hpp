// One piece of work, compiled into a file with -Ofast and into one without.
#pragma once

#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <vector>

using Bits = std::vector<std::uint32_t>;

Bits results_with_ofast(const std::vector<float>& x, const std::vector<float>& dy);

/// The bits of several ops' results, with every NaN made the same. Static: each file has its own.
static inline Bits results(const std::vector<float>& x, const std::vector<float>& dy) {
  namespace fq = fakequant;
  Bits all;
  const auto keep = [&](fq::Span<const float> values) {
    for (const float& value : values) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &value, sizeof bits);
      all.push_back((bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC00000U : bits);
    }
  };

  const fq::Scheme affine = fq::affine(fq::quint8);
  const std::vector<float> tenth = {0.1F};
  const std::vector<float> zero_point = {101};
  keep(fq::fake_quant(x, fq::QParams(affine, tenth, zero_point)));

  const auto gradients = fq::lsq_backward(dy, x, {affine, tenth, zero_point});
  keep(gradients.x);
  keep(gradients.scale);
  keep(gradients.zero_point);

  for (const fq::Scheme& scheme : {fq::affine(fq::quint4, fq::per_group(-1, 32)), fq::mxfp4()}) {
    fq::MinMaxObserver observer(scheme);
    observer.observe(x);
    const fq::QParams q = observer.qparams();
    keep(q.scale());
    keep(q.zero_point());
    keep(fq::fake_quant(x, q));
  }
  return all;
}
