// The work that is timed: each function readies its parameters and returns one steady step.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "step.hpp"

namespace bench {

template <class T>
using Kernel = std::function<Job(const Step<T>&)>;

template <class Values>
std::vector<double> doubles(const Values& values) {
  return std::vector<double>(values.begin(), values.end());
}

inline fq::Options noisy() {
  fq::Options options;
  options.noise = fq::Noise{1, 2, 3};
  return options;
}

template <class T = float>
Kernel<T> forward(const fq::Scheme& scheme, const fq::Options& options = noisy()) {
  return [=](const Step<T>& s) -> Job {
    return {[options, x = s.x(), y = s.y(), q = fq::dynamic_qparams(s.x(), scheme)] {
      fq::fake_quant(x, q, y, options);
    }};
  };
}

inline Kernel<float> dynamic(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    return {[s, scheme] { fq::dynamic_fake_quant(s.x(), scheme, s.y()); }};
  };
}

inline Kernel<float> moving_average(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    return {[s, layer = fq::FakeQuantize(scheme)]() mutable { layer.forward(s.x(), s.y()); }};
  };
}

inline Kernel<float> ste(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    return {[s, q = fq::dynamic_qparams(s.x(), scheme)] {
      fq::fake_quant(s.x(), q, s.y());
      fq::fake_quant_backward(s.dy(), s.x(), q, s.dx());
    }};
  };
}

inline Kernel<float> ste_with_mask(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    std::vector<char> bytes(fq::SteMask::bytes_for(s.shape.elements()));
    return {[s, bytes, q = fq::dynamic_qparams(s.x(), scheme)]() mutable {
      const fq::SteMask mask(bytes.data(), bytes.size());
      fq::fake_quant(s.x(), q, s.y(), mask);
      fq::fake_quant_backward(s.dy(), mask, s.dx());
    }};
  };
}

/// The result is the gradient of the scales.
inline Kernel<float> lsq(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    std::vector<float> scale(
        static_cast<std::size_t>(fq::grid_shape(scheme.granularity, s.shape).elements()));
    fq::lsq_initialize(s.x(), scheme, scale);
    const auto gradient = std::make_shared<std::vector<float>>(scale.size());
    const auto step = [s, scheme, scale, gradient] {
      const fq::LsqParams params{scheme, scale};
      fq::lsq(s.x(), params, s.y());
      fq::lsq_backward(s.dy(), s.x(), params, {s.dx(), *gradient});
    };
    return {step, [gradient] { return Arrays{doubles(*gradient)}; }};
  };
}

/// The results are the gradients of the parameters, summed over the steps.
template <class Quantizer>
Kernel<float> learned(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    const auto layer = std::make_shared<Quantizer>(scheme);
    if constexpr (std::is_same_v<Quantizer, fq::DsqQuantizer>) {
      // The peers' definition has the paper's first range, and not a searched one.
      layer->initialize(s.x());
      const auto learned = layer->parameters();
      fq::clip_range_initialize(s.x(), scheme, learned[2].values, learned[1].values);
    }
    const auto step = [s, layer, context = fq::Context()]() mutable {
      layer->forward(s.x(), s.y(), context);
      layer->backward(s.dy(), s.x(), context, s.dx());
    };
    const auto results = [layer] {
      Arrays gradients;
      for (const fq::Parameter& p : layer->parameters()) gradients.push_back(doubles(p.gradients));
      return gradients;
    };
    return {step, results};
  };
}

/// The lower and the upper end of each group.
inline Arrays findings(const fq::MinMaxObserver& observer) {
  return {doubles(observer.lower()), doubles(observer.upper())};
}

/// The first group's counts, and then its bin width and the number of its first bin.
inline Arrays findings(const fq::HistogramObserver<>& observer) {
  const fq::Histogram histogram = observer.histogram();
  return {doubles(histogram.counts),
          {histogram.bin_width, static_cast<double>(histogram.first_bin)}};
}

template <class Observer>
Kernel<float> observe(const Observer& fresh) {
  return [=](const Step<float>& s) -> Job {
    const auto observer = std::make_shared<Observer>(fresh);
    return {[s, observer] { observer->observe(s.x()); },
            [observer] { return findings(*observer); }};
  };
}

inline auto in_bytes(const Step<float>& s, const fq::Scheme& scheme) {
  return fq::quantize<std::uint8_t>(s.x(), fq::dynamic_qparams(s.x(), scheme));
}

inline Kernel<float> quantize(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    return {[s, real = in_bytes(s, scheme)]() mutable {
      fq::quantize(s.x(), real.qparams, real.codes);
    }};
  };
}

inline Kernel<float> dequantize(const fq::Scheme& scheme) {
  return [=](const Step<float>& s) -> Job {
    return {[s, real = in_bytes(s, scheme)] { fq::dequantize(real.codes, real.qparams, s.y()); }};
  };
}

}  // namespace bench
