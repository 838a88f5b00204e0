// Compiled once per instruction set; the build names each copy's table.
#include "formats/floats.h"
#include "formats/int8.h"
#include "formats/low_bit_matmul.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"

namespace draftwood {
namespace {

constexpr WeightFormat kFormats[] = {float_format<Bf16>("bfloat16"),
                                     float_format<F16>("float16"),
                                     float_format<F32>("float32"),
                                     kInt8Format,
                                     block_format<SmallBlock<4, false>>("Q4_0"),
                                     block_format<SmallBlock<4, true>>("Q4_1"),
                                     block_format<SmallBlock<5, false>>("Q5_0"),
                                     block_format<SmallBlock<5, true>>("Q5_1"),
                                     block_format<Q8_0>("Q8_0"),
                                     k_format<SuperBlock<4>>("Q4_K"),
                                     k_format<SuperBlock<5>>("Q5_K"),
                                     k_format<Q6_K>("Q6_K"),
                                     block_format<IQ4_NL>("IQ4_NL"),
                                     block_format<IQ4_XS>("IQ4_XS"),
                                     block_format<MXFP4>("MXFP4"),
                                     block_format<NVFP4>("NVFP4"),
                                     low_bit_format<Q2_K>("Q2_K", false),
                                     low_bit_format<Q3_K>("Q3_K", false),
                                     low_bit_format<TernaryType<true>>("TQ1_0", false),
                                     low_bit_format<TernaryType<false>>("TQ2_0", false),
                                     low_bit_format<IQ1_S>("IQ1_S"),
                                     low_bit_format<IQ1_M>("IQ1_M"),
                                     low_bit_format<IQ2_XXS>("IQ2_XXS"),
                                     low_bit_format<IQ2_XS>("IQ2_XS"),
                                     low_bit_format<Expanded<IQ2_S, 3>>("IQ2_S"),
                                     low_bit_format<Expanded<IQ3_XXS, 4, 2>>("IQ3_XXS"),
                                     low_bit_format<Expanded<IQ3_S, 4>>("IQ3_S")};
constexpr KVFormat kKVFormats[] = {kv_format<F32>("float32"), kv_format<F16>("float16")};

template <class Entry, size_t Size>
constexpr Table<Entry> table(const Entry (&entries)[Size]) {
  return {entries, Size};
}

}  // namespace

extern const Kernels KERNELS_TABLE = {
    KERNELS_NAME, table(kFormats), table(kElementwise), table(kKVFormats), rms_norm, center,
    rope,         convolve,        delta_rule,          log_sum_exp};

}  // namespace draftwood
