// Stands in for CUDA's header, so that a C++ compiler builds csrc/device/runtime.cu, kernels and
// all, against device.cpp.
#pragma once

#include <cstddef>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
// A block's threads run one after the other, thread 0 last. That honours a barrier after which only
// thread 0 goes on.
#define __shared__ static thread_local
#define __syncthreads()

inline void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }

struct Coordinate {
  unsigned x;
};
inline thread_local Coordinate blockIdx, threadIdx;

// With CUDA's values, which PyTorch relies on.
enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidDevice = 101,
  cudaErrorNotReady = 600,
  cudaErrorIllegalAddress = 700
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal = 0, cudaStreamCaptureModeRelaxed = 2 };
struct cudaFuncAttributes {};
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2, cudaMemcpyDefault = 4 };
using cudaStream_t = struct SimulatedStream*;
using cudaEvent_t = struct SimulatedEvent*;

extern "C" {
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* index);
cudaError_t cudaSetDevice(int index);
cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index);
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaMalloc(void** address, size_t bytes);
cudaError_t cudaMallocHost(void** address, size_t bytes);
cudaError_t cudaFree(void* address);
cudaError_t cudaFreeHost(void* address);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, int kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream);

// Where the device itself finds an address. A host address stays as it is.
char* behind(const void* address);

// Declares an access by the work that is next put on the stream. A race ends the process.
void touch(cudaStream_t stream, const void* address, size_t bytes, bool writes, const char* what);

// MPI also keeps a handle on the allocation, so to free that afterwards ends the process.
void touch_by_mpi(const void* address, size_t bytes, bool writes);
}

void enqueue(cudaStream_t stream, std::function<void()> work);

// Applies behind() to every word of an argument.
void rebase(void* argument, size_t bytes);
void launch_grid(const void* kernel, cudaStream_t stream, unsigned blocks, unsigned threads,
                 std::function<void()> thread);

template <class... Parameters, class... Arguments>
void simulate(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, cudaStream_t stream,
              Arguments... arguments) {
  (rebase(&arguments, sizeof arguments), ...);
  launch_grid(reinterpret_cast<const void*>(kernel), stream, blocks, threads,
              [=] { kernel(arguments...); });
}
#define GPU_LAUNCH simulate
#define GPU_STORE_FOR_HOST(address, value) __atomic_store_n(address, value, __ATOMIC_RELEASE)
