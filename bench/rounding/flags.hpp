// The command line.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "rounding/distributions.hpp"
#include "rounding/settings.hpp"
#include "rounding/text.hpp"

namespace rounding {

/// A flag that takes one comma-separated list each time, so that file names may follow it.
inline CLI::Option* add_list(CLI::App& app, const char* name, std::vector<std::string>& list,
                             const std::string& help) {
  return app.add_option(name, list, help + "\nDefault: " + joined(list, ","))
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
}

inline void add_input_flags(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Tensors");
  CLI::Option* files =
      app.add_option("files", settings.files,
                     ".safetensors, .npy or .npz files, a model's folder,\nor its .index.json");
  std::vector<std::string> names;
  for (const auto& [name, sampler] : samplers()) names.push_back(name);
  add_list(app, "--distribution", settings.distributions, "What to measure without files")
      ->check(CLI::IsMember(names))
      ->excludes(files);
  app.add_option("--include", settings.include, "Only tensors whose name matches, as in '*.weight'")
      ->allow_extra_args(false)
      ->type_name("GLOB");
  app.add_option("--exclude", settings.exclude, "No tensors whose name matches")
      ->allow_extra_args(false)
      ->type_name("GLOB");
  app.add_flag("--transpose", settings.transpose, "For matrices stored as inputs x outputs");
  app.add_option("--max-values", settings.max_values, "Refuse a tensor with more values")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 40).description(""))
      ->capture_default_str();
}

inline void add_scheme_flags(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Schemes");
  add_list(app, "-f,--format", settings.formats,
           "intN (symmetric), uintN (affine), eXmY (with IEEE's infinities\n"
           "and NaNs), eXmYfinite (with none), e4m3fn, e4m3fnuz, e5m2fnuz,\n"
           "e2m1fn, e2m3fn, e3m2fn, nf4, nvfp4, and mxfp8, mxfp8_e5m2,\n"
           "mxfp6, mxfp6_e3m2, mxfp4 and mxint8, each with an optional\n"
           "scale rule: mxfp4:floor, :ceil, :rceil or :even. Or any\n"
           "text of parse_scheme, such as gguf:q4_k or 'int4 scale_type half'");
  add_list(app, "-g,--granularity", settings.granularities,
           "tensor, channel (first axis), column, token (last axis),\n"
           "group:N, block:RxC. A format may have groups of its own");
  add_list(app, "-r,--rounding", settings.roundings,
           "half_even, half_away, half_up, floor, ceil, toward_zero,\nstochastic, all");
  app.add_flag("--search", settings.search, "Follow each scheme with its searched scales");
}

inline void add_measurement_flags(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Measurement");
  app.add_option("--updates", settings.updates, "Updates for drift; 0 leaves drift out")
      ->check(CLI::Range(0, 100000).description(""))
      ->capture_default_str();
  app.add_option("--update-size", settings.update_size, "Each update, as a share of the RMS")
      ->check(CLI::Range(1e-6, 1.0).description(""))
      ->capture_default_str();
  app.add_option("--seed", settings.seed, "For stochastic rounding and the distributions")
      ->capture_default_str();
  app.add_flag("--no-speed", settings.skip_speed, "Leave timing out, so that output is repeatable");
}

inline void add_output_flags(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Output (a FILE of - replaces the table on standard output)");
  app.add_option("--csv", settings.csv, "Write CSV")->type_name("FILE");
  app.add_option("--json", settings.json, "Write JSON")->type_name("FILE");
  app.add_option("--svg", settings.svg, "Draw a chart")->type_name("FILE");
  app.add_option("--title", settings.title, "The heading of the table and the chart");
  app.add_flag("--each-tensor", settings.each_tensor, "Report every tensor as well as the total");
  app.add_option("--worst", settings.worst,
                 "Rank the N tensors of lowest SQNR under each format\nand granularity")
      ->check(CLI::Range(1, 1000000).description(""))
      ->type_name("N");
  app.add_flag("-q,--quiet", settings.quiet, "Show no progress and no notes");
}

inline void add_flags(CLI::App& app, Settings& settings) {
  app.description("Compares rounding modes, formats and granularities on your tensors.");
  app.footer(
      "Example:\n  fakequant_bench_rounding model.safetensors --include '*.weight' \\\n"
      "    -f int4,nf4,mxfp4 -g channel,group:32 -r half_even,stochastic --svg chart.svg");
  add_input_flags(app, settings);
  add_scheme_flags(app, settings);
  add_measurement_flags(app, settings);
  add_output_flags(app, settings);
}

}  // namespace rounding
