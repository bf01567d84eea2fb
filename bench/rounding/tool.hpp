// The rounding comparison, from its arguments to its exit status.
#pragma once

#include <cmath>
#include <exception>
#include <ostream>
#include <stdexcept>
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
};

inline void compare_and_report(const Settings& settings, const Host& host) {
  if (std::isnan(settings.update_size)) throw std::invalid_argument("--update-size needs a number");
  const std::vector<Output> outputs = choose_outputs(settings);
  Log log(host.err, settings.quiet ? ProgressStyle::none : host.progress);
  Results results = compare(settings, log);
  if (!settings.skip_speed) results.speeds = host.time_candidates(results.candidates, log);
  log.clear_progress();
  for (const Output& output : outputs) write_output(output, results, host.out);
}

/// Returns 0, or 2 for flags that cannot be parsed, or 1 for any other error.
inline int run_tool(int argc, const char* const* argv, const Host& host) {
  Settings settings;
  CLI::App app;
  add_flags(app, settings);
  try {
    app.parse(argc, argv);
    compare_and_report(settings, host);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error, host.out, host.err) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    host.err << "error: " << plain_text(error.what()) << '\n';
    return 1;
  }
}

}  // namespace rounding
