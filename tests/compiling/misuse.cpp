// A formula and its call, which are right as they stand. Each macro below breaks them in one way,
// and tests.cmake checks that the compiler then says why.
#include <fakequant/extending.hpp>

namespace fakequant::detail {

struct Backward : LevelFormula<float> {
  using LevelFormula::LevelFormula;
#if defined(COUNT_OUTSIDE_ITS_ENUM)
  enum Input{kX, kDy, kOther};
  static constexpr int kInputs = 2;
#else
  enum Input { kX, kDy, kInputs };
#endif
#if defined(TOO_MANY_SUMS)
  enum Sum{kSums = kMaxOperands + 1};
#endif
  enum Output { kDx, kOutputs };
  static constexpr int kStagedWidth = 8;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
#if defined(PARAMETER_READ_AS_AN_INPUT)
    io.output(kDx, io.input(kZeroPoint));
#else
    io.output(kDx, keep(this->level(io).inside(), io.input(kDy)));
#endif
  }
};

void run(Call<float>& call, const GroupOperands<float>& group, InputOperand dy, OutputOperand dx) {
#if defined(INPUT_LEFT_OUT)
  call.run(Backward(group.levels), group, dx);
#else
  call.run(Backward(group.levels), group, dy, dx);
#endif
}

}  // namespace fakequant::detail
