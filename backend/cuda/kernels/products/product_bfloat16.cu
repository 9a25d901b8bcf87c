#include "backend/cuda/kernels/products/product_entries.h"

namespace tilefuse::cuda {

template Entry product_entry<Bfloat16>(const Packed& b, bool is_exact, int row_units);
template Entry unpack_entry<Bfloat16>(const Packed& b);

}  // namespace tilefuse::cuda
