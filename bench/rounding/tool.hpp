// The rounding comparison, from its arguments to its exit status.
#pragma once

#include <cmath>
#include <exception>
#include <new>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "rounding/compare.hpp"
#include "rounding/flags.hpp"
#include "rounding/outputs.hpp"

namespace rounding {

/// What the tool takes from the process that it runs in.
struct Host {
  std::ostream& out;
  std::ostream& err;
  ProgressStyle progress;
  std::vector<Speed> (*time_candidates)(const std::vector<Candidate>&, Log&);
  OpenArchive open_archive = nullptr;
};

/// Runs a step whose failure is no reason to lose the others' results.
template <class Step>
void attempt(const std::string& purpose, std::vector<std::string>& errors, Step step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    errors.push_back("there is too little memory to " + purpose);
  } catch (const std::exception& error) {
    errors.emplace_back(error.what());
  }
}

/// Reports all that could be measured, and returns what went wrong with the rest.
inline std::vector<std::string> compare_and_report(const Settings& settings, const Host& host) {
  if (std::isnan(settings.update_size)) throw std::invalid_argument("--update-size needs a number");
  const std::vector<Output> outputs = choose_outputs(settings);
  Log log(host.err, host.progress, settings.quiet);
  Results results = compare(settings, host.open_archive, log);
  if (results.tensor_count == 0) return results.errors;
  if (!settings.skip_speed) {
    attempt("time the schemes", results.errors,
            [&] { results.speeds = host.time_candidates(results.candidates, log); });
  }
  log.clear_progress();
  for (const Output& output : outputs) {
    attempt("write to " + output.path, results.errors,
            [&] { write_output(output, results, settings, host.out); });
  }
  return results.errors;
}

/// Returns 0, or 2 for flags that cannot be parsed, or 1 for any other error.
inline int run_tool(int argc, const char* const* argv, const Host& host) {
  Settings settings;
  CLI::App app;
  add_flags(app, settings);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error, host.out, host.err) == 0 ? 0 : 2;
  }
  std::vector<std::string> errors;
  attempt("compare the schemes", errors, [&] { errors = compare_and_report(settings, host); });
  for (const std::string& error : errors) host.err << "error: " << plain_text(error) << '\n';
  return errors.empty() ? 0 : 1;
}

}  // namespace rounding
