// A C interface to the cases, so that another program can time them in its own loop.
// bench/peers/library.py is the other side of it.
#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include "../case.hpp"

namespace {

struct OpenJob {
  bench::Job job;
  bench::Arrays results;
};

/// Returns null, or the message of what `action` threw, which lasts until the next failure.
template <class Action>
const char* failure_of(const Action& action) {
  static std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

extern "C" {
#pragma GCC visibility push(default)

const char* bench_instruction_set() {
  static const std::string name = bench::instruction_set();
  return name.c_str();
}

std::size_t bench_cases() { return bench::cases().size(); }
const char* bench_name(std::size_t index) { return bench::cases()[index].name.c_str(); }
std::size_t bench_bytes(std::size_t index) { return bench::cases()[index].bytes; }
int bench_batch(std::size_t index) { return bench::cases()[index].batch(); }

void bench_fill(std::size_t index, const bench::Buffers* buffers) {
  const bench::Case& timed = bench::cases()[index];
  timed.fill(*buffers, timed.elements);
}

/// Readies a case on the caller's buffers, which must last until `bench_close`.
const char* bench_open(std::size_t index, const bench::Buffers* buffers, void** job) {
  return failure_of([&] { *job = new OpenJob{bench::cases()[index].ready(*buffers), {}}; });
}

const char* bench_run(void* job, int steps) {
  return failure_of([&] {
    for (int i = 0; i < steps; ++i) static_cast<OpenJob*>(job)->job.step();
  });
}

/// Gathers the arrays that `bench_result` reads, and counts them.
const char* bench_gather(void* job, std::size_t* count) {
  OpenJob& open = *static_cast<OpenJob*>(job);
  return failure_of([&] {
    open.results = open.job.results();
    *count = open.results.size();
  });
}

const double* bench_result(void* job, std::size_t index, std::size_t* size) {
  const std::vector<double>& values = static_cast<OpenJob*>(job)->results[index];
  *size = values.size();
  return values.data();
}

void bench_close(void* job) { delete static_cast<OpenJob*>(job); }

#pragma GCC visibility pop
}
