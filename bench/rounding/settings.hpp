// What the user asked for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rounding {

struct Settings {
  std::vector<std::string> files;
  std::vector<std::string> distributions{"normal", "laplace", "student_t"};
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  bool transpose = false;
  std::int64_t max_values = std::int64_t{1} << 30;

  std::vector<std::string> formats{"int8", "int4",  "int2",  "e4m3fn",
                                   "nf4",  "mxfp8", "mxfp4", "nvfp4"};
  std::vector<std::string> granularities{"tensor", "channel", "group:32"};
  std::vector<std::string> roundings{"all"};
  bool search = false;

  int updates = 100;
  double update_size = 0.001;
  std::uint64_t seed = 0;
  bool skip_speed = false;

  bool each_tensor = false;
  int worst = 0;
  bool quiet = false;
  std::string csv;
  std::string json;
  std::string svg;
  std::string title;
};

}  // namespace rounding
