#include "kernels/adasum_loops.h"
#include "kernels/checksum_loop.h"
#include "kernels/kernels.h"
#include "kernels/reduce_loops.h"

const hpcdl::Kernels hpcdl::kPortableKernels{"portable", reduce_any_dtype, dot_products_any_dtype,
                                             blend_any_dtype, checksum_of_words};
