// Compiled once per instruction set; the build names each copy's table.
#include "formats/floats.h"
#include "formats/int8.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/rowwise.h"

namespace draftwood {
namespace {

constexpr WeightFormat kFormats[] = {float_format<Bf16>("bfloat16"), float_format<F16>("float16"),
                                     float_format<F32>("float32"), kInt8Format};

template <class Entry, size_t Size>
constexpr Table<Entry> table(const Entry (&entries)[Size]) {
  return {entries, Size};
}

}  // namespace

const Kernels KERNELS_TABLE = {KERNELS_NAME, table(kFormats), table(kElementwise), attend, rms_norm, center,
                               rope,         log_sum_exp};

}  // namespace draftwood
