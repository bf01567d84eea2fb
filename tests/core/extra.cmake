# The reference and the generators visit every element of every property test.
set_source_files_properties(support/reference.cpp support/generators.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-ffp-contract=off" SKIP_PRECOMPILE_HEADERS ON)
