// Built with -fno-exceptions: ops work, and a bad argument's message reaches the handler.
#include <fakequant/fakequant.hpp>
#include <string>
#include <vector>

#include "expect.hpp"

namespace fq = fakequant;

namespace {

const std::vector<float> ties(24, 1.25F);
std::vector<float> output(24);

void on_error(const char* message) {
  expect(std::string(message) == "fake_quant: per_channel(1) of a 4x6 tensor needs 6 scales, got 4",
         message);
  expect(output == std::vector<float>(24, 1), "the output is as the last good call left it");
  std::exit(EXIT_SUCCESS);
}

void quantize_with_four_scales(int axis, float scale) {
  const fq::QParams q(fq::symmetric(fq::qint4, fq::per_channel(axis)), std::vector(4, scale));
  fq::fake_quant(fq::view(ties.data(), {4, 6}), q, fq::view(output.data(), {4, 6}));
}

}  // namespace

int main() {
  quantize_with_four_scales(0, 0.5F);
  expect(output == std::vector<float>(24, 1), "1.25 goes to the even level, 2 * 0.5");
  fq::set_error_handler(on_error);
  quantize_with_four_scales(1, 0.25F);
  expect(false, "the bad call does not return");
}
