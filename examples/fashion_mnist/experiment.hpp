// Trains in float, then with each method at each width, and prints the test accuracies.
#pragma once

#include <string>
#include <vector>

namespace fashion {

struct Settings {
  std::string data_folder;
  std::string export_folder;  ///< Empty for no export.
  std::vector<int> bits = {8, 4, 2};
  int float_epochs = 4;
  int qat_epochs = 2;
  unsigned seed = 0;
  int threads = 1;
};

void run_experiment(const Settings& settings);

}  // namespace fashion
