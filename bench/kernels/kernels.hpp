// The work that is timed: each function readies its parameters and returns one steady step.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "beside_copy.hpp"

namespace bench {

template <class T>
using Kernel = std::function<Work(Step<T>&)>;

inline fq::Options noisy() {
  fq::Options options;
  options.noise = fq::Noise{1, 2, 3};
  return options;
}

template <class T = float>
Kernel<T> forward(const fq::Scheme& scheme, const fq::Options& options = noisy()) {
  return [=](Step<T>& s) -> Work {
    return [options, x = s.x(), y = s.y(), q = fq::dynamic_qparams(s.x(), scheme)] {
      fq::fake_quant(x, q, y, options);
    };
  };
}

inline Kernel<float> dynamic(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, scheme] { fq::dynamic_fake_quant(s.x(), scheme, s.y()); };
  };
}

inline Kernel<float> moving_average(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, layer = fq::FakeQuantize(scheme)]() mutable { layer.forward(s.x(), s.y()); };
  };
}

inline Kernel<float> ste(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, q = fq::dynamic_qparams(s.x(), scheme)] {
      fq::fake_quant(s.x(), q, s.y());
      fq::fake_quant_backward(s.dy(), s.x(), q, s.dx());
    };
  };
}

inline Kernel<float> ste_with_mask(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    std::vector<char> bytes(fq::SteMask::bytes_for(s.shape.elements()));
    return [&s, bytes, q = fq::dynamic_qparams(s.x(), scheme)]() mutable {
      const fq::SteMask mask(bytes.data(), bytes.size());
      fq::fake_quant(s.x(), q, s.y(), mask);
      fq::fake_quant_backward(s.dy(), mask, s.dx());
    };
  };
}

inline Kernel<float> lsq(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    std::vector<float> scale(
        static_cast<std::size_t>(fq::grid_shape(scheme.granularity, s.shape).elements()));
    fq::lsq_initialize(s.x(), scheme, scale);
    return [&s, scheme, scale, gradient = scale]() mutable {
      const fq::LsqParams params{scheme, scale};
      fq::lsq(s.x(), params, s.y());
      fq::lsq_backward(s.dy(), s.x(), params, {s.dx(), gradient});
    };
  };
}

template <class Quantizer>
Kernel<float> learned(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, layer = Quantizer(scheme), context = fq::Context()]() mutable {
      layer.forward(s.x(), s.y(), context);
      layer.backward(s.dy(), s.x(), context, s.dx());
    };
  };
}

template <class Observer>
Kernel<float> observe(const Observer& fresh) {
  return [=](Step<float>& s) -> Work {
    return [&s, observer = fresh]() mutable { observer.observe(s.x()); };
  };
}

inline Kernel<float> quantize(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, real = fq::quantize<std::uint8_t>(s.x(),
                                                  fq::dynamic_qparams(s.x(), scheme))]() mutable {
      fq::quantize(s.x(), real.qparams, real.codes);
    };
  };
}

inline Kernel<float> dequantize(const fq::Scheme& scheme) {
  return [=](Step<float>& s) -> Work {
    return [&s, real = fq::quantize<std::uint8_t>(s.x(), fq::dynamic_qparams(s.x(), scheme))] {
      fq::dequantize(real.codes, real.qparams, s.y());
    };
  };
}

}  // namespace bench
