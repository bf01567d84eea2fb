// The released file of this name listed kernels in `detail`, only so that each was compiled once.
#pragma once

#include <fakequant/fakequant.hpp>
