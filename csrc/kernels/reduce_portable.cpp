#include "kernels/reduce_loops.h"

void hpcdl::reduce_portable(const ReduceJob& job) { reduce_any_dtype(job); }
