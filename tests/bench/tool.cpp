// The rounding comparison, run through its command line.
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

TEST_CASE("the figures of a small tensor are those worked out by hand") {
  // The step of int4 is 1. The squares sum to 64, and four values are half a step off.
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Scratch scratch;
  const json all = report({save_one(scratch, {7, 2.5F, -2.5F, 1.5F, nan, -0.5F}, {6}), "-f", "int4",
                           "-g", "tensor", "-r", "half_even,floor,toward_zero"});
  const double rms = std::sqrt(64.0 / 5);
  const json& rows = all["total"]["schemes"];
  CHECK(all["total"]["values"] == 5);
  CHECK_THAT(all["notes"].at(0).get<std::string>(), ContainsSubstring("left out 1 of its values"));
  for (const json& row : rows) CHECK(number(row, "sqnr_db") == Approx(10 * std::log10(64 / 1.0)));
  CHECK(number(rows[0], "bias") == Approx(1 / (5 * rms)));
  CHECK(number(rows[1], "bias") == Approx(-2 / (5 * rms)));
  CHECK(number(rows[2], "bias") == 0);
  CHECK(number(rows[2], "magnitude_bias") == Approx(-2 / (5 * rms)));
}

TEST_CASE("uniform data follows the theory of a uniform quantizer") {
  const json rows = schemes({"--distribution", "uniform", "-f", "int8", "-g", "tensor", "-r",
                             "half_even,stochastic,floor,ceil", "--updates", "20"});
  // The step is 1/127, and the signal's power 1/3. Noise is step^2 over 12, 6 and 3.
  const double nearest = 20 * std::log10(2 * 127.0);
  CHECK_THAT(number(rows[0], "sqnr_db"), WithinAbs(nearest, 0.05));
  CHECK_THAT(number(rows[1], "sqnr_db"), WithinAbs(nearest - 10 * std::log10(2), 0.05));
  CHECK_THAT(number(rows[2], "sqnr_db"), WithinAbs(nearest - 10 * std::log10(4), 0.05));
  const double step_in_rms = std::sqrt(3.0) / 127;
  CHECK_THAT(number(rows[1], "bias"), WithinAbs(0, step_in_rms / 100));
  CHECK_THAT(number(rows[2], "bias"), WithinRel(-step_in_rms / 2, 0.01));

  CHECK(number(rows[0], "drift") == -1);
  CHECK_THAT(number(rows[1], "drift"), WithinAbs(0, 0.02));
  CHECK(number(rows[2], "drift") == -1);
  // Each update moves a whole step, but the top 20 of 254 steps get on average half of them.
  CHECK_THAT(number(rows[3], "drift"), WithinRel(step_in_rms / 0.001 * (1 - 10.0 / 254) - 1, 0.01));
}

TEST_CASE("bits per value count scales and zero points") {
  const Scratch scratch;
  const std::string file = save_one(scratch, std::vector<float>(384, 1), {2, 3, 64});
  const auto bits = [&](const char* format, const char* granularity) {
    const json rows = schemes({file, "-f", format, "-g", granularity, "-r", "floor"});
    return Approx(number(rows.at(0), "bits_per_value"));
  };
  CHECK(bits("int4", "tensor") == 4 + 32.0 / 384);
  CHECK(bits("int4", "channel") == 4 + 32.0 / 192);
  CHECK(bits("int4", "column") == 4 + 32.0 / 2);
  CHECK(bits("int4", "token") == 4 + 32.0 / 64);
  CHECK(bits("uint3", "group:128") == 3 + 4 * 35.0 / 384);
  CHECK(bits("e3m2", "block:2x64") == 6 + 32.0 / 128);
  CHECK(bits("e3m1finite", "tensor") == 5 + 32.0 / 384);
  CHECK(bits("nf4", "group:64") == 4.5);
  CHECK(bits("mxfp4", "tensor") == 4.25);
  CHECK(bits("nvfp4", "tensor") == 4.5 + 32.0 / 384);
}

TEST_CASE("the clipped share is that of values whose gradient is cut") {
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, {7.5F, 1, 0, -2}, {4}), "-f",
                             "mxfp4:floor,mxfp4:rceil", "-r", "half_even"});
  CHECK(number(rows[0], "clipped_share") == 0.25);
  CHECK(number(rows[1], "clipped_share") == 0);
}

TEST_CASE("a tensor counts in the total by its size, not its magnitude") {
  fakequant::io::SafetensorsWriter writer;
  writer.add("large", std::vector<float>{1024, 1024});
  writer.add("small", std::vector<float>{1, 0.25F});
  const Scratch scratch;
  writer.save(scratch.path("w"));
  const json all =
      report({scratch.path("w"), "-f", "int2", "-g", "tensor", "-r", "floor", "--each-tensor"});
  CHECK(all["tensors"][0]["schemes"][0]["sqnr_db"].is_null());
  CHECK(number(all["tensors"][1]["schemes"][0], "sqnr_db") == Approx(10 * std::log10(17)));
  CHECK(number(all["total"]["schemes"][0], "sqnr_db") == Approx(10 * std::log10(34)));
}

TEST_CASE("--transpose swaps channels and columns") {
  const std::string file = fixture("float32.npy");
  const json plain = schemes({file, "-f", "int3", "-g", "column", "-r", "half_even"});
  const json swapped =
      schemes({file, "-f", "int3", "-g", "channel", "-r", "half_even", "--transpose"});
  CHECK(number(swapped[0], "sqnr_db") == Approx(number(plain[0], "sqnr_db")));
}

TEST_CASE("what cannot be measured is skipped with a note") {
  const Outcome outcome = run({"-g", "token,group:2", fixture("mixed.safetensors")});
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, ContainsSubstring("mixed.safetensors: 5 tensors, 97 values"));
  CHECK_THAT(outcome.err, ContainsSubstring("skipped int64: it holds I64") &&
                              ContainsSubstring("skipped empty: it is empty") &&
                              ContainsSubstring("own groups: mxfp8, mxfp4, nvfp4") &&
                              ContainsSubstring("measuring"));
  CHECK(run({"-q", fixture("scalar.npy")}).err.empty());
}

TEST_CASE("tensors are chosen by name, and each scheme is measured once") {
  const json all = report({"--include", "*float*", "--exclude", "*16", fixture("mixed.safetensors"),
                           "-f", "int4,int4", "-g", "tensor", "-r", "floor,all", "--each-tensor"});
  CHECK(all["tensors"].size() == 2);
  CHECK(all["total"]["schemes"].size() == 7);
}

TEST_CASE("a tensor's name stays text in every output") {
  const Scratch scratch;
  const std::string name = "=1,\"</text><b>&\n\x1b";
  const Outcome outcome =
      run({save_one(scratch, {1, 2, 3}, {3}, name), "--each-tensor", "--csv", scratch.path("csv"),
           "--svg", scratch.path("svg"), "--json", scratch.path("json")});
  CHECK_THAT(outcome.out + outcome.err,
             ContainsSubstring(R"(<b>&\x0a\x1b)") && !ContainsSubstring("\x1b"));
  CHECK_THAT(file_bytes(scratch.path("csv")),
             ContainsSubstring(R"(tensor,"'=1,""</text><b>&\x0a\x1b",int8,tensor,half_even,)"));
  CHECK_THAT(file_bytes(scratch.path("svg")),
             ContainsSubstring(R"(&#60;b&#62;&#38;\x0a\x1b)") && !ContainsSubstring("<b>"));
  CHECK(json::parse(file_bytes(scratch.path("json")))["tensors"][0]["name"] == name);
}

TEST_CASE("an exact result is charted without a bad coordinate") {
  const Outcome outcome =
      run({fixture("scalar.npy"), "-f", "mxfp8", "--title", "one", "--svg", "-"});
  CHECK_THAT(outcome.out, ContainsSubstring(">exact<") && !ContainsSubstring("inf") &&
                              !ContainsSubstring("nan"));
}

TEST_CASE("bad requests are refused by name before anything is measured") {
  const Scratch scratch;
  const std::string good = fixture("float32.npy");
  check_fails({"-f", "int4,fp9"}, 1,
              "--format fp9: parse_scheme: 'fp9' is no known word; the nearest");
  check_fails({"-f", "int1"}, 1, "symmetric 1-bit");
  check_fails({"-f", "int33"}, 1, "from 1 to 32 bits");
  check_fails({"-g", "group:0"}, 1, "--granularity group:0");
  check_fails({"-r", "nearest"}, 1, "--rounding nearest");
  check_fails({"--updates", "-1"}, 2, "--updates");
  check_fails({"--update-size", "nan"}, 1, "--update-size");
  check_fails({"--distribution", "cauchy"}, 2, "cauchy");
  check_fails({good, fixture("torch.pt")}, 1, "pickle");
  check_fails({good, scratch.path("absent.npy")}, 1, "absent.npy: cannot open");
  check_fails({good, "--max-values", "23"}, 1, "24 values, over the limit of 23");
  check_fails({good, "--include", "x"}, 1, "no float tensor");
  check_fails({save_one(scratch, {0, 0}, {2})}, 1, "no tensor has a value other than zero");
  check_fails({"--csv", scratch.path("absent/out.csv")}, 1, "folder does not exist");
  check_fails({"--csv", "-", "--json", "-"}, 1, "two outputs");
  CHECK_THAT(run({"--help"}).out, ContainsSubstring("--granularity"));
}

TEST_CASE("an output never replaces a file of tensors") {
  const Scratch scratch;
  const std::string bytes = file_bytes(fixture("float32.npy"));
  const std::string input = scratch.write("weights", bytes);
  check_fails({input, "--csv", input}, 1, "one of the inputs");
  check_fails({"--csv", scratch.write("w.npy", bytes)}, 1, "named like a file of tensors");
  CHECK(file_bytes(input) == bytes);
  CHECK(file_bytes(scratch.path("w.npy")) == bytes);
}

TEST_CASE("any text of parse_scheme is a format, whose bits count its scales as they are stored") {
  const Scratch scratch;
  const std::string file = save_one(scratch, normal_values(1024), {2, 512});
  const json rows =
      schemes({file, "-f", "GGUF:Q4_0,gguf:q4_1,gguf:q6_k,int[-7,7] channel scale_type e4m3", "-r",
               "half_even,stochastic"});
  REQUIRE(rows.size() == 8);
  const double bits[] = {4.5, 5, 6.5625, 4 + 8.0 / 512};
  for (std::size_t i = 0; i < 4; ++i) {
    CHECK(number(rows[2 * i], "bits_per_value") == bits[i]);
    CHECK(number(rows[2 * i], "sqnr_db") > 16);
    CHECK_THAT(number(rows[2 * i + 1], "drift"), WithinAbs(0, 0.3));
  }
  CHECK(rows[6]["granularity"] == "per_channel(0)");
  check_fails({"-f", "int4 floor"}, 1, "the rounding mode goes in --rounding");
  check_fails({"-g", "channel floor"}, 1, "unknown granularity");
}

TEST_CASE("a stored scale is measured at the tensor's own magnitude") {
  const Scratch scratch;
  std::vector<float> values = normal_values(64);
  for (float& value : values) value *= 1e-9F;
  const json rows = schemes(
      {save_one(scratch, values, {64}), "-f", "gguf:q8_0,int8", "-g", "tensor", "-r", "half_even"});
  CHECK(number(rows.at(0), "sqnr_db") == 0);  // no half is that small
  CHECK(number(rows.at(1), "sqnr_db") > 40);
}

TEST_CASE("--search follows each scheme with its searched scales") {
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, normal_values(8192), {2, 4096}), "-f", "int3,nvfp4",
                             "-g", "tensor", "-r", "half_even", "--search"});
  REQUIRE(rows.size() == 4);
  CHECK(rows[1]["format"] == "int3 searched");
  CHECK(rows[3]["format"] == "nvfp4 searched");
  // The best even steps leave a normal 13.3 dB with 7 levels, and 14.3 dB with 8.
  CHECK_THAT(number(rows[1], "sqnr_db"), WithinAbs(13.9, 0.5));
  CHECK(number(rows[0], "sqnr_db") < 11);
  CHECK(number(rows[3], "sqnr_db") > number(rows[2], "sqnr_db") + 1);
}
