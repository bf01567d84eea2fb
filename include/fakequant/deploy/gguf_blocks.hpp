// The block of each GGUF type, as a row of data. Its scheme is the short name "gguf:" and its name.
#pragma once

#include <cstdint>

#include "fakequant/core/config.hpp"

namespace fakequant {

namespace deploy::gguf {

/// A type of tensor in a GGUF file.
struct Type {
  const char* name;  ///< as llama.cpp writes it, such as "Q4_K"
  int id;            ///< in the file's table of tensors
  int block_size;    ///< weights in a block, which must divide a row
  int block_bytes;
};

}  // namespace deploy::gguf

namespace detail {

/// Some bits of each of a block's numbers. `width` numbers lie in as many neighbouring bytes; the
/// next `width` lie in the next bits of the same bytes; and when those are full, new bytes begin.
struct BitPlane {
  int byte = 0;
  int bits = 0;  // 0 if there is no such plane
  int width = 1;
  int place = 0;    // of its lowest bit in the number
  int low_bit = 0;  // of the first numbers in their bytes
  int begin = 0;    // it has the numbers from here up to `end`
  int end = 256;
};

/// Numbers are stored less the lowest that they can be, unless one plane has all eight bits of them
/// in two's complement.
struct BitPlanes {
  BitPlane planes[3];
};

struct GgufBlock {
  deploy::gguf::Type type;
  BitPlanes codes;
  int scale_byte = 0;
  int offset_byte = 0;  // where nested offsets are, this holds the negative of their outer scale
  BitPlanes scale_codes = {};
  BitPlanes offset_codes = {};
};

// Q4_K and Q5_K have six bits of each. The last four keep their top bits above the first four's.
inline constexpr BitPlanes kSixBitScales{
    {{4, 6, 4, 0, 0, 0, 4}, {12, 4, 4, 0, 0, 4, 8}, {4, 2, 4, 4, 6, 4, 8}}};
inline constexpr BitPlanes kSixBitOffsets{
    {{8, 6, 4, 0, 0, 0, 4}, {12, 4, 4, 0, 4, 4, 8}, {8, 2, 4, 4, 6, 4, 8}}};

// clang-format off
inline constexpr GgufBlock kGgufBlocks[] = {
    {{"Q4_0", 2, 32, 18},      {{{2, 4, 16}}}},
    {{"Q4_1", 3, 32, 20},      {{{4, 4, 16}}}, 0, 2},
    {{"Q5_0", 6, 32, 22},      {{{6, 4, 16}, {2, 1, 1, 4}}}},
    {{"Q5_1", 7, 32, 24},      {{{8, 4, 16}, {4, 1, 1, 4}}}, 0, 2},
    {{"Q8_0", 8, 32, 34},      {{{2, 8}}}},
    {{"Q2_K", 10, 256, 84},    {{{16, 2, 32}}}, 80, 82, {{{0, 4, 16}}}, {{{0, 4, 16, 0, 4}}}},
    {{"Q3_K", 11, 256, 110},   {{{32, 2, 32}, {0, 1, 32, 2}}}, 108, 0, {{{96, 4, 8}, {104, 2, 4, 4}}}},
    {{"Q4_K", 12, 256, 144},   {{{16, 4, 32}}}, 0, 2, kSixBitScales, kSixBitOffsets},
    {{"Q5_K", 13, 256, 176},   {{{48, 4, 32}, {16, 1, 32, 4}}}, 0, 2, kSixBitScales, kSixBitOffsets},
    {{"Q6_K", 14, 256, 210},   {{{0, 4, 64}, {128, 2, 32, 4}}}, 208, 0, {{{192, 8}}}},
    {{"IQ4_NL", 20, 32, 18},   {{{2, 4, 16}}}},
    {{"IQ4_XS", 23, 256, 136}, {{{8, 4, 16}}}, 0, 0, {{{4, 4, 1}, {2, 2, 1, 4}}}},
    {{"TQ2_0", 35, 256, 66},   {{{0, 2, 32}}}, 64},
    {{"MXFP4", 39, 32, 17},    {{{1, 4, 16}}}},
};
// clang-format on

}  // namespace detail
}  // namespace fakequant
