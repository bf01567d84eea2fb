// The short names that `parse_scheme` takes as its first word, and the words that they stand for.
#pragma once

namespace fakequant::detail {

struct ShortName {
  const char* name;
  const char* words;
};

// Every GGUF type but MXFP4 stores halves, and its decoder takes them with either sign.
#define FAKEQUANT_HALVES " scale_type half signed_scales"
#define FAKEQUANT_IQ4 "codebook[16]{-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113}"

inline constexpr ShortName kShortNames[] = {
    {"mxfp8", "e4m3fn group:32 mx_floor"},
    {"mxfp8_e5m2", "e5m2 group:32 mx_floor"},
    {"mxfp6", "e2m3fn group:32 mx_floor"},
    {"mxfp6_e3m2", "e3m2fn group:32 mx_floor"},
    {"mxfp4", "e2m1fn group:32 mx_floor"},
    {"mxint8", "int[-127,127] group:32 mx_floor"},
    {"nvfp4", "e2m1fn group:16 nvfp4 pytorch"},
    {"nvfp4:modelopt", "e2m1fn group:16 nvfp4 least_scale 0.001953125"},
    {"nvfp4:transformer_engine", "e2m1fn group:16 nvfp4 least_scale 0"},
    {"bitnet", "int[-1,1] tensor mean_abs pytorch least_scale 1e-5"},
    {"bitnet:half", "int[-1,1] tensor mean_abs pytorch least_scale 1.00135803e-5 scale_type half"},
    {"gguf:q4_0", "int4 group:32 peak" FAKEQUANT_HALVES},
    {"gguf:q4_1", "uint4 offset group:32" FAKEQUANT_HALVES},
    {"gguf:q5_0", "int5 group:32 peak" FAKEQUANT_HALVES},
    {"gguf:q5_1", "uint5 offset group:32" FAKEQUANT_HALVES},
    {"gguf:q8_0", "int8 group:32" FAKEQUANT_HALVES},
    {"gguf:q2_k", "uint2 offset group:16 search nested(16, int[0,15])" FAKEQUANT_HALVES},
    {"gguf:q3_k", "int3 group:16 search nested(16, int[-32,31])" FAKEQUANT_HALVES},
    {"gguf:q4_k", "uint4 offset group:32 search nested(8, int[0,63])" FAKEQUANT_HALVES},
    {"gguf:q5_k", "uint5 offset group:32 search nested(8, int[0,63])" FAKEQUANT_HALVES},
    {"gguf:q6_k", "int6 group:16 search nested(16, int[-128,127])" FAKEQUANT_HALVES},
    {"gguf:iq4_nl", FAKEQUANT_IQ4 " group:32 search" FAKEQUANT_HALVES},
    {"gguf:iq4_xs", FAKEQUANT_IQ4 " group:32 search nested(8, int[-32,31])" FAKEQUANT_HALVES},
    {"gguf:tq2_0", "int[-1,1] group:256" FAKEQUANT_HALVES},
    {"gguf:mxfp4", "e2m1fn group:32 mx_floor"},
    {"onnxruntime:int2", "int2 group:32 peak signed_scales"},
    {"onnxruntime:int4", "int4 group:32 peak signed_scales"},
    {"onnxruntime:int8", "int8 group:32 peak signed_scales"},
    {"onnxruntime:uint2", "uint2 group:32"},
    {"onnxruntime:uint4", "uint4 group:32"},
    {"onnxruntime:uint8", "uint8 group:32"},
    {"compressed_tensors:int4", "int4 group:128 half_range"},
    {"compressed_tensors:int8", "int8 group:128 half_range"},
    {"compressed_tensors:uint4", "uint4 group:128"},
    {"compressed_tensors:uint8", "uint8 group:128"},
    {"bitsandbytes:nf4", "nf4 group:64 least_scale 0"},
};

/// Names that are refused, since each could mean several schemes, and what the message offers.
inline constexpr ShortName kVagueNames[] = {{"fp8", "e4m3fn, e5m2 and mxfp8"},
                                            {"fp6", "e2m3fn, e3m2fn and mxfp6"},
                                            {"fp4", "e2m1fn, mxfp4 and nvfp4"}};

#undef FAKEQUANT_HALVES
#undef FAKEQUANT_IQ4

}  // namespace fakequant::detail
