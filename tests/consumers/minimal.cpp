// The headers, Eigen and C++17 all arrive through the target.
#include <fakequant/fakequant.hpp>

#include "expect.hpp"

int main() {
  const fakequant::QParams q(fakequant::symmetric(fakequant::qint4, fakequant::per_channel(0)),
                             Eigen::Vector2f(0.5F, 0.25F));
  expect(q.scale().size() == 2 && q.scale()[1] == 0.25F, "QParams holds an Eigen vector's scales");
}
