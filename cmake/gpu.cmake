# Builds csrc/device/runtime.cu into the library `gpu_library`, and sets `gpu_version`.
# It calls the vendor's compiler itself: CMake's HIP support needs a newer CMake and ROCm than many
# sites have.

if(HPCDL_GPU STREQUAL "cuda")
  set(compiler_name nvcc)
  set(usual_homes "$ENV{CUDA_HOME}" "$ENV{CUDA_PATH}" /usr/local/cuda)
else()
  set(compiler_name hipcc)
  set(usual_homes "$ENV{ROCM_PATH}" /opt/rocm)
endif()
unset(gpu_compiler CACHE)
if(HPCDL_GPU_HOME)
  find_program(gpu_compiler ${compiler_name} PATHS "${HPCDL_GPU_HOME}/bin" NO_DEFAULT_PATH)
  set(searched "in ${HPCDL_GPU_HOME}/bin")
else()
  find_program(gpu_compiler ${compiler_name} PATHS ${usual_homes} PATH_SUFFIXES bin)
  set(searched "on the PATH")
endif()
if(NOT gpu_compiler)
  message(FATAL_ERROR "A ${HPCDL_GPU} build needs ${compiler_name}, which is not ${searched}. "
                      "Load the toolkit's module, or give its prefix as HPCDL_GPU_HOME")
endif()

# Without this, hipcc hands over to nvcc wherever it finds one.
set(compile "${CMAKE_COMMAND}" -E env HIP_PLATFORM=amd "${gpu_compiler}")
execute_process(COMMAND ${compile} --version OUTPUT_VARIABLE about ERROR_QUIET)
if(NOT about MATCHES "(release|HIP version:) ([0-9]+\\.[0-9]+)")
  message(FATAL_ERROR "${gpu_compiler} --version does not name a version")
endif()
set(gpu_version "${CMAKE_MATCH_2}")
string(REGEX REPLACE "[, ]+" ";" architectures "${HPCDL_GPU_ARCHITECTURES}")

# No fused multiply-add, so that the GPU computes the same bits as the CPU.
if(HPCDL_GPU STREQUAL "cuda")
  set(flags -ccbin "${CMAKE_CXX_COMPILER}" -fmad=false --expt-relaxed-constexpr --threads 0
            -Xcompiler -fPIC,-fvisibility=hidden)
  if(HPCDL_WERROR)
    list(APPEND flags --Werror all-warnings)
  endif()
  if(NOT architectures AND gpu_version VERSION_LESS 11.5)
    set(architectures 60 70 80)
  elseif(NOT architectures)
    list(APPEND flags -arch=all-major)
  endif()
  foreach(architecture IN LISTS architectures)
    string(REGEX REPLACE "^sm_|\\.|\\+PTX$" "" number "${architecture}")
    list(APPEND flags -gencode arch=compute_${number},code=sm_${number}
                      -gencode arch=compute_${number},code=compute_${number})
  endforeach()
else()
  set(flags -x hip -ffp-contract=off -fPIC -fvisibility=hidden -Wall -Wno-unknown-warning-option
            -Wno-bitwise-instead-of-logical)
  if(HPCDL_WERROR)
    list(APPEND flags -Werror -Wno-unused-command-line-argument)
  endif()
  if(NOT architectures AND gpu_version VERSION_LESS 6)
    set(architectures gfx908 gfx90a)
  elseif(NOT architectures)
    set(architectures gfx908 gfx90a gfx942)
  endif()
  list(TRANSFORM architectures PREPEND --offload-arch=)
  list(APPEND flags ${architectures})
endif()

set(gpu_library "${PROJECT_BINARY_DIR}/libhpcdl_gpu.so")
set(csrc "${PROJECT_SOURCE_DIR}/csrc")
file(GLOB gpu_headers "${csrc}/common/*.h" "${csrc}/device/*.h" "${csrc}/kernels/*.h")
add_custom_command(
  OUTPUT "${gpu_library}"
  COMMAND ${compile} -std=c++17 -O3 -shared ${flags} -I "${csrc}" "${csrc}/device/runtime.cu"
          -o "${gpu_library}"
  DEPENDS "${csrc}/device/runtime.cu" ${gpu_headers}
  COMMENT "Building the ${HPCDL_GPU} kernels"
  VERBATIM
)
add_custom_target(gpu ALL DEPENDS "${gpu_library}")

if(HPCDL_NCCL_HOME)
  unset(nccl_header CACHE)
  find_file(nccl_header NAMES nccl.h rccl/rccl.h rccl.h PATHS "${HPCDL_NCCL_HOME}/include" NO_DEFAULT_PATH)
  if(NOT nccl_header)
    message(FATAL_ERROR "HPCDL_NCCL_HOME is ${HPCDL_NCCL_HOME}, which has no include/nccl.h or rccl.h")
  endif()
  set(nccl_check "${PROJECT_BINARY_DIR}/nccl_abi_check.o")
  add_custom_command(
    OUTPUT "${nccl_check}"
    COMMAND ${compile} -std=c++17 -c ${flags} -I "${csrc}" -I "${HPCDL_NCCL_HOME}/include"
            -include "${nccl_header}" "${csrc}/transport/nccl/abi_check.cpp" -o "${nccl_check}"
    DEPENDS "${csrc}/transport/nccl/abi_check.cpp" "${csrc}/transport/nccl/abi.h" "${nccl_header}"
    COMMENT "Checking ${nccl_header}"
    VERBATIM
  )
  add_custom_target(nccl_abi_check ALL DEPENDS "${nccl_check}")
endif()
