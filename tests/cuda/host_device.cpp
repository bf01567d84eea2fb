// The device that is the host.
#include "cuda/own_ops.hpp"

namespace fakequant::test {

Session::~Session() = default;

const Queue& Session::queue() const {
  static const HostQueue queue;
  return queue;
}

}  // namespace fakequant::test
