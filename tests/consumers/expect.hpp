// The one assertion of these programs, which depend on nothing but the library.
#pragma once

#include <cstdio>
#include <cstdlib>

inline void expect(bool holds, const char* claim) {
  std::printf("%s: %s\n", holds ? "ok" : "FAILED", claim);
  if (!holds) std::exit(EXIT_FAILURE);
}
