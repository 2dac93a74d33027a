// Compiled with -mavx2 -mf16c.
#include "kernels/reduce_loops.h"

void hpcdl::reduce_avx2(const ReduceJob& job) { reduce_any_dtype(job); }
