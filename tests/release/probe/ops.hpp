// The ops of the main API.
#pragma once

#include <cmath>
#include <cstdint>
#include <fakequant/deploy/gguf.hpp>
#include <string>
#include <vector>

#include "schemes.hpp"

namespace probe {

/// The ops that are given their parameters, from `qparams(sample)`.
template <class Parameters>
void given_ops(const std::string& name, const Parameters& qparams) {
  const fq::Options options = with_noise();
  on_samples("fake_quant/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    const fq::QParams q = qparams(s);
    std::vector<std::uint8_t> bits(fq::SteMask::bytes_for(kShape.elements()));
    const fq::SteMask mask(bits.data(), bits.size());
    auto y = zeros_like(x);
    auto dx = dy;
    fq::fake_quant(x, q, y, mask, options);
    fq::fake_quant_backward(dy, mask, fq::add_to(dx));
    add(y, dx, fq::fake_quant(x, q, options), fq::fake_quant_backward(dy, x, q, options));
  });
  on_samples("quantize/" + name, [&](Digest& add, const Sample& s, auto& x, auto&) {
    add(fq::quantize(x, qparams(s), options));
  });
  on_samples("dequantize/" + name, [&](Digest& add, const Sample& s, auto& x, auto&) {
    const fq::QParams q = qparams(s);
    const fq::IntFormat range = q.scheme().format.codes();
    fq::NdArray<std::int64_t> codes(kShape);
    const std::int64_t span = range.qmax - range.qmin;
    for (std::int64_t i = 0; i < kShape.elements(); ++i) codes[i] = range.qmin + i % 80 * span / 79;
    add(fq::dequantize<ElementOf<decltype(x)>>(codes, q));
  });
  on_samples("health/" + name, [&](Digest& add, const Sample& s, auto& x, auto&) {
    const fq::Health health = fq::health(x, qparams(s), options);
    add(health.sqnr_db, health.clipped_low_share, health.clipped_high_share, health.flushed_share,
        health.levels_used, health.non_finite);
  });
}

inline void dynamic_ops(const std::string& name, const fq::Scheme& scheme) {
  fq::Options options = with_noise();
  options.ste = fq::Ste::clipped;
  on_samples("dynamic_qparams/" + name, [&](Digest& add, const Sample&, auto& x, auto&) {
    add(fq::dynamic_qparams(x, scheme, options));
  });
  on_samples("dynamic_fake_quant/" + name, [&](Digest& add, const Sample&, auto& x, auto& dy) {
    const auto result = fq::dynamic_fake_quant(x, scheme, options);
    add(result.y, result.qparams, fq::dynamic_fake_quant_backward(dy, x, scheme, options));
  });
  on_samples("moving_abs_max/" + name, [&](Digest& add, const Sample& s, auto& x, auto&) {
    Floats abs_max = around(s.magnitude, groups_of(scheme));
    abs_max[0] = 0;
    const auto result = fq::moving_abs_max_fake_quant(x, scheme, {abs_max, 0.75}, options);
    add(result.y, result.qparams, abs_max);
  });
}

inline void learned_ops(const std::string& name, const fq::Scheme& scheme) {
  const fq::Options options = with_noise();
  const std::int64_t groups = groups_of(scheme);
  const bool affine = scheme.symmetry == fq::Symmetry::affine;
  const auto lower_of = [&](const Sample& s) {
    Floats lower = around(2 * s.magnitude, groups);
    for (float& value : lower) value = -value;
    return lower;
  };
  on_samples("lsq/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    const fq::QParams q = given_qparams(scheme, s.magnitude);
    const fq::LsqParams params{scheme, q.scale(), affine ? q.zero_point() : fq::AnyView()};
    const auto back = fq::lsq_backward(dy, x, params, options);
    add(fq::lsq(x, params, options), back.x, back.scale, back.zero_point, fq::to_qparams(params));
  });
  on_samples("tqt/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    const Floats threshold(groups, static_cast<float>(std::ilogb(s.magnitude)) + 0.3F);
    const fq::TqtParams params{scheme, threshold};
    const auto back = fq::tqt_backward(dy, x, params, options);
    add(fq::tqt(x, params, options), back.x, back.log2_threshold, fq::to_qparams(params));
  });
  on_samples("pact/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    const fq::PactParams params{scheme, affine ? lower_of(s) : fq::AnyView(),
                                around(3 * s.magnitude, groups)};
    const auto back = fq::pact_backward(dy, x, params, options);
    add(fq::pact(x, params, options), back.x, back.lower, back.upper, fq::to_qparams(params));
  });
  on_samples("dsq/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    Floats alpha = around(0.4, groups);
    if (groups > 2) alpha[1] = -1, alpha[2] = 2;
    const fq::DsqParams params{scheme, alpha, affine ? lower_of(s) : fq::AnyView(),
                               around(3 * s.magnitude, groups)};
    const auto back = fq::dsq_backward(dy, x, params, options);
    add(fq::dsq(x, params, options), back.x, back.alpha, back.lower, back.upper,
        fq::to_qparams(params));
  });
}

inline void rounding_ops(const std::string& name, const fq::Scheme& scheme) {
  on_samples("learned_round/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
    const fq::QParams q = given_qparams(scheme, s.magnitude);
    auto v = zeros_like(x);
    fq::ada_round_initialize(x, q, v);
    for (const auto method : {fq::LearnedRounding::auto_round, fq::LearnedRounding::ada_round,
                              fq::LearnedRounding::hard_ada_round}) {
      const auto back = fq::learned_round_backward(dy, x, q, dy, method);
      add(v, fq::learned_round(x, q, dy, method), back.x, back.v, back.scale, back.zero_point);
    }
  });
}

/// Each runtime's scheme, on rows that its blocks divide.
inline void deployed_schemes() {
  for (const std::string words :
       {"gguf:q4_0",       "gguf:q4_1",        "gguf:q5_0",         "gguf:q5_1",
        "gguf:q8_0",       "gguf:q2_k",        "gguf:q3_k",         "gguf:q4_k",
        "gguf:q5_k",       "gguf:q6_k",        "gguf:iq4_nl",       "gguf:iq4_xs",
        "gguf:tq2_0",      "gguf:mxfp4",       "nvfp4:modelopt",    "nvfp4:transformer_engine",
        "bitnet",          "onnxruntime:int4", "onnxruntime:uint4", "compressed_tensors:int4",
        "bitsandbytes:nf4"}) {
    const fq::Scheme scheme = fq::parse_scheme(words);
    for (const Data data : {Data::ordinary, Data::nonfinite, Data::tiny, Data::zero_groups}) {
      report("dynamic_fake_quant/" + words + "/" + std::to_string(static_cast<int>(data)),
             [&](Digest& add) {
               const auto [x, dy] = make_batch<float>({3, 512}, data, 0);
               const auto result = fq::dynamic_fake_quant(x, scheme);
               add(result.y, result.qparams, fq::quantize(x, result.qparams).codes,
                   fq::fake_quant_backward(dy, x, result.qparams));
               if (words.rfind("gguf", 0) == 0 && data != Data::nonfinite)
                 add(fq::deploy::gguf::encode(fq::quantize(x, result.qparams)));
             });
    }
  }
}

inline void first_values(const std::string& name, const fq::Scheme& scheme) {
  const bool affine = scheme.symmetry == fq::Symmetry::affine;
  Floats first(groups_of(scheme));
  Floats second = first;
  const fq::AnyOutput if_affine = affine ? fq::AnyOutput(second) : fq::AnyOutput();
  on_samples("lsq_initialize/" + name, [&](Digest& add, const Sample&, auto& x, auto&) {
    fq::lsq_initialize(x, scheme, first, if_affine);
    add(first, second);
  });
  on_samples("tqt_initialize/" + name, [&](Digest& add, const Sample&, auto& x, auto&) {
    fq::tqt_initialize(x, scheme, first);
    add(first);
  });
  on_samples("clip_range_initialize/" + name, [&](Digest& add, const Sample&, auto& x, auto&) {
    fq::clip_range_initialize(x, scheme, if_affine, first);
    add(first, second);
  });
}

/// What takes no tensor of reals.
inline void scheme_facts(const std::string& name, const fq::Scheme& scheme) {
  const fq::Format& format = scheme.format;
  report("describe/" + name + "/none/none", [&](Digest& add) {
    add(format.bits(), format.codes().qmin, format.codes().qmax, format.lowest(), format.highest(),
        fq::grid_shape(scheme.granularity, kShape), fq::to_string(scheme));
  });
  report("pack/" + name + "/none/none", [&](Digest& add) {
    const fq::IntFormat range = format.codes();
    std::vector<std::int64_t> codes;
    for (int i = 0; i < 37; ++i) codes.push_back(range.qmin + i % (range.qmax - range.qmin + 1));
    const std::vector<std::uint8_t> bytes = fq::pack(codes, format);
    std::vector<std::int64_t> unpacked(codes.size());
    fq::unpack(bytes, format, unpacked);
    add(bytes, unpacked);
  });
  report("scale_codes/" + name + "/none/none",
         [&](Digest& add) { add(fq::scale_codes(given_qparams(scheme, 1))); });
}

inline void layer_ops() {
  on_samples("fake_quant_bias/int:qint32/plain", [](Digest& add, const Sample& s, auto& x, auto&) {
    const auto bias = fq::view(x.data(), {3}, {80});
    const auto result = fq::fake_quant_bias(bias, fq::QParams(fq::affine(fq::quint8), 0.02, 3),
                                            given_qparams(usual_scheme("int:qint8"), s.magnitude));
    add(result.y, result.qparams, result.clipped);
  });
  on_samples("fold_batch_norm/none/plain", [](Digest& add, const Sample&, auto& x, auto& dy) {
    fq::FoldParams params{Floats{0.7F, 0, -0.3F}, around(0.1, 3), around(0.3, 3), around(2, 3),
                          around(0.2, 3)};
    for (int pass = 0; pass < 2; ++pass) {
      const auto folded = fq::fold_batch_norm(x, params);
      const auto back = fq::fold_batch_norm_backward(dy, around(0.6, 3), x, params);
      add(folded.weight, folded.bias, back.weight, back.gamma, back.beta, back.mean, back.variance,
          back.bias);
      params.prefolded_variance = around(1.5, 3);
    }
  });
  on_samples("batch_statistics/none/plain", [](Digest& add, const Sample&, auto& x, auto&) {
    const auto statistics = fq::batch_statistics(x, 1);
    auto dx = zeros_like(x);
    fq::batch_statistics_backward(around(3, 2), around(5, 2), x, 1, statistics.mean, dx);
    add(statistics.mean, statistics.variance, dx);
  });
}

/// A tensor large enough for the fast loops and for an executor, in two orders of memory.
template <class T>
void large_tensor(const std::string& name, const fq::Scheme& scheme, const std::string& element) {
  static const fq::Shape shape{3, 50, 520};
  static const Batch<T> batch = make_batch<T>(shape, Data::ordinary, 0);
  fq::Options options = with_noise();
  options.executor = [](std::int64_t count, fq::Task task) {
    while (count-- > 0) task(count, count + 1);
  };
  options.shard = fq::Shard{{3, 0, 0}, {9, 50, 520}};
  const std::string rest = name + "/" + element + "/large";
  for (const bool row_major : {true, false}) {
    const auto x =
        row_major ? fq::view(batch.x.data(), shape) : fq::view(batch.x.data(), shape, {1, 3, 150});
    const std::string suffix = rest + (row_major ? "" : "_column_major");
    report("dynamic_fake_quant/" + suffix,
           [&](Digest& add) { add(fq::dynamic_fake_quant(x, scheme, options).y); });
    report("lsq/" + suffix, [&](Digest& add) {
      const fq::QParams q = given_qparams(scheme, 1, shape);
      const auto back = fq::lsq_backward(batch.dy, x, {scheme, q.scale()}, options);
      add(back.x, back.scale);
    });
  }
}

inline void main_ops() {
  for (const auto& [name, scheme] : all_schemes()) {
    const auto given = [&](const std::string& variant, const fq::Scheme& of, float fraction) {
      given_ops(variant, [&](const Sample& sample) {
        return given_qparams(of, sample.magnitude, kShape, fraction);
      });
    };
    given(name, scheme, 0);
    if (scheme.symmetry == fq::Symmetry::affine && scheme.convention != fq::Convention::onnx) {
      given(name + "+fractional_zero_point", scheme, -0.5F);
    }
    dynamic_ops(name, scheme);
    learned_ops(name, scheme);
    rounding_ops(name, scheme);
    first_values(name, scheme);
    scheme_facts(name, scheme);
  }
  for (const auto& [name, scheme] : few_schemes()) {
    large_tensor<Eigen::half>(name, scheme, "half");
    large_tensor<Eigen::bfloat16>(name, scheme, "bfloat16");
    large_tensor<float>(name, scheme, "float");
    large_tensor<double>(name, scheme, "double");
  }
  on_samples("fake_quant/int:qint4/identity", [](Digest& add, const Sample& s, auto& x, auto& dy) {
    fq::Options options;
    options.ste = fq::Ste::identity;
    const fq::QParams q = given_qparams(usual_scheme("int:qint4"), s.magnitude);
    add(fq::fake_quant_backward(dy, x, q, options));
  });
  on_samples("hadamard/none/plain", [](Digest& add, const Sample&, auto& x, auto&) {
    const Floats signs{1, -1, -1, 1, 1, 1, -1, 1};
    add(fq::hadamard(x, {8, signs}), fq::inverse_hadamard(x, {2, {}, 1}));
  });
  deployed_schemes();
  layer_ops();
}

}  // namespace probe
