// What every test file parses, precompiled once.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <unsupported/Eigen/CXX11/Tensor>
#include <variant>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/catch.hpp"
