#include "support/prebuilt.hpp"

FAKEQUANT_TEST_KERNELS(template, double)
