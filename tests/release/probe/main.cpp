// Hashes what the library gives, through the public API alone, so that it builds on the release
// too.
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "compat.hpp"
#include "functional.hpp"
#include "ops.hpp"
#include "stored.hpp"

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string command = words.empty() ? "" : words[0];
  if ((command == "hashes" || command == "cases") && words.size() == 1) {
    probe::main_ops();
    probe::functional_ops();
    probe::compat_ops();
    probe::train_subjects();
    probe::print_hashes(command == "cases" ? 5 : 2);
  } else if (command == "stored" && words.size() == 2) {
    probe::read_stored(words[1]);
    probe::print_hashes(2);
  } else if (command == "save" && words.size() == 3) {
    probe::save_subjects(words[1], words[2]);
  } else {
    std::cerr
        << "usage: probe hashes | probe cases | probe stored FOLDER | probe save FILE PREFIX\n";
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "probe: " << error.what() << '\n';
  return 1;
}
