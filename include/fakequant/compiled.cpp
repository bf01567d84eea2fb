// The one source file of compiled mode. It builds every function of the boundary (core/config.hpp),
// and with them every kernel. Compile it with optimization, whatever the rest of the program has.
#undef FAKEQUANT_COMPILED
#define FAKEQUANT_COMPILED
#define FAKEQUANT_BUILDING

#include "fakequant/compat/megengine.hpp"
#include "fakequant/compat/mqbench.hpp"
#include "fakequant/compat/onnx.hpp"
#include "fakequant/compat/paddle.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "fakequant/compat/tensorflow.hpp"
#include "fakequant/model.hpp"
#include "fakequant/ops/ranges.hpp"
