// Compiled once per instruction set; the build names each copy's table.
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

namespace draftwood {

const Kernels KERNELS_TABLE = {KERNELS_NAME, pack_row, matmul, attend, rms_norm,   center,
                               add,          silu,     swiglu, gru,    log_sum_exp};

}  // namespace draftwood
