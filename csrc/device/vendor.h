// One spelling for CUDA and HIP: GPU(Malloc) is cudaMalloc or hipMalloc.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#define GPU_ALLOCATE_PINNED(address, bytes) hipHostMalloc(address, bytes, hipHostMallocDefault)
#define GPU_FREE_PINNED hipHostFree
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define GPU_ALLOCATE_PINNED cudaMallocHost
#define GPU_FREE_PINNED cudaFreeHost
#endif

// The tests bring their own, to run the kernels on a CPU.
#ifndef GPU_LAUNCH
#define GPU_STORE_FOR_HOST(address, value) (*static_cast<volatile uint64_t*>(address) = value)
#define GPU_LAUNCH(kernel, blocks, threads, stream, ...) \
  kernel<<<blocks, threads, 0, stream>>>(__VA_ARGS__)
#endif
