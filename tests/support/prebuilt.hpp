// The library, with its kernels compiled once in kernels*.cpp instead of in every test file.
#pragma once

#include <fakequant/fakequant.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_TEST_KERNEL(prefix, T, F) prefix void set_formula<T, F>(Job<T>&, const F&);

#define FAKEQUANT_TEST_KERNELS(prefix, T)                                                  \
  namespace fakequant::detail {                                                            \
  inline namespace FAKEQUANT_ABI {                                                         \
  prefix class Call<T>;                                                                    \
  prefix class Operand<T>;                                                                 \
  prefix void fit_scales<T>(const RangeToScale&, const T*, const T*, std::int64_t, float*, \
                            float*);                                                       \
  prefix void fill<T>(T, std::int64_t, T*);                                                \
  FAKEQUANT_TEST_KERNEL(prefix, T, FakeQuantForward<T>)                                    \
  FAKEQUANT_TEST_KERNEL(prefix, T, ClippedBackward<T>)                                     \
  FAKEQUANT_TEST_KERNEL(prefix, T, Copy)                                                   \
  FAKEQUANT_TEST_KERNEL(prefix, T, Encode<T>)                                              \
  FAKEQUANT_TEST_KERNEL(prefix, T, Decode<T>)                                              \
  FAKEQUANT_TEST_KERNEL(prefix, T, LsqBackward<T>)                                         \
  FAKEQUANT_TEST_KERNEL(prefix, T, DsqBackward<T>)                                         \
  FAKEQUANT_TEST_KERNEL(prefix, T, PactBackward)                                           \
  FAKEQUANT_TEST_KERNEL(prefix, T, MeanMagnitude)                                          \
  }                                                                                        \
  }
// NOLINTEND(bugprone-macro-parentheses)

FAKEQUANT_TEST_KERNELS(extern template, float)
FAKEQUANT_TEST_KERNELS(extern template, double)
