// Objects that several threads use at once, and ops that run while a thread or the program ends.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

template <class Quantizer>
void check_shared_evaluation(Quantizer quantizer) {
  const NdArray<float> wide({8, 200}, Dice(1).normals(1600));
  const NdArray<float> narrow({8, 3}, Dice(2).normals(24));
  quantizer.forward(wide);
  quantizer.eval();
  Quantizer alone = quantizer;
  std::atomic<int> wrong{0};
  const auto evaluate = [&](const NdArray<float>* x, const Values& want) {
    Context context;
    for (int round = 0; round < 40; ++round) {
      wrong += values_of(quantizer.forward(*x)) != want;
      wrong += values_of(quantizer.forward(*x, context)) != want;
    }
  };
  const Values want = values_of(alone.forward(narrow));
  std::thread other(evaluate, &wide, values_of(alone.forward(wide)));
  evaluate(&narrow, want);
  other.join();
  CHECK(wrong == 0);
}

TEST_CASE("several threads may run the forward of one quantizer in evaluation") {
  const Scheme rows = affine(quint4, per_channel(0));
  check_shared_evaluation(FakeQuantize(rows));
  check_shared_evaluation(FakeQuantize(HistogramObserver(rows, Percentile(99), 64)));
  check_shared_evaluation(LsqQuantizer(rows));
  check_shared_evaluation(DsqQuantizer(rows));
}

/// Runs ops that need scratch memory when it is destroyed.
struct LastUser {
  bool* worked;

  static bool ops_work() {
    const std::vector<Eigen::half> x{Eigen::half(-7), Eigen::half(2.25F)};
    FakeQuantize quantizer(symmetric(qint4));
    return values_of(dynamic_fake_quant(x, symmetric(qint4)).y) == Values{-7, 2} &&
           values_of(quantizer.forward(x)) == Values{-7, 2};
  }

  ~LastUser() {
    if (worked != nullptr) {
      *worked = ops_work();
    } else if (!ops_work()) {
      std::puts("An op in the destructor of a static object gave a wrong result.");
      std::_Exit(1);
    }
  }
};

TEST_CASE("an op works in the destructor of an object that outlives the thread's scratch memory") {
  static const LastUser at_exit{nullptr};
  CHECK(LastUser::ops_work());
  bool worked = false;
  std::thread([&worked] {
    thread_local const LastUser older_than_the_scratch{&worked};
    LastUser::ops_work();
  }).join();
  CHECK(worked);
}

}  // namespace
}  // namespace fakequant::test
