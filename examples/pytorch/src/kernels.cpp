// The library's compiled mode: its kernels are built here, once, for the other files.
#include <fakequant/compiled.cpp>  // NOLINT(bugprone-suspicious-include)
