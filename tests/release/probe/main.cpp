// Prints a named hash for each case, through the public API alone, so that it builds on any
// release.
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "compat.hpp"
#include "functional.hpp"
#include "ops.hpp"
#include "stored.hpp"
#include "subjects.hpp"

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 1 && words[0] == "hashes") {
    probe::main_ops();
    probe::functional_ops();
    probe::compat_ops();
    probe::train_subjects();
  } else if (words.size() == 2 && words[0] == "save") {
    probe::save_subjects(words[1]);
  } else if (words.size() == 2 && words[0] == "resume") {
    probe::resume_subjects(words[1]);
  } else {
    std::cerr << "usage: probe hashes | probe save FOLDER | probe resume FOLDER\n";
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "probe: " << error.what() << '\n';
  return 1;
}
