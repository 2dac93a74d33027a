set(double "${PROJECT_SOURCE_DIR}/tests/gpu/double")
add_library(simulated_gpu SHARED "${double}/device.cpp" "${double}/nccl.cpp" "${double}/kernels.cpp")
target_include_directories(simulated_gpu PRIVATE "${double}" "${PROJECT_SOURCE_DIR}/csrc")
target_compile_options(simulated_gpu PRIVATE -O0)
target_link_libraries(simulated_gpu PRIVATE Threads::Threads)
set_target_properties(simulated_gpu PROPERTIES CXX_VISIBILITY_PRESET default)

add_executable(engine_tests
  cluster.cpp
  harness.cpp
  memory_network.cpp
  buffer_test.cpp
  collectives_test.cpp
  gpu_test.cpp
  hooks_test.cpp
  kernels_test.cpp
  matching_test.cpp
  messages_test.cpp
  stopping_test.cpp
  watching_test.cpp
)
target_link_libraries(engine_tests PRIVATE engine simulated_gpu)
target_compile_definitions(engine_tests PRIVATE SIMULATED_GPU="$<TARGET_FILE:simulated_gpu>")
# Compiling the tests takes longer than running them.
target_compile_options(engine_tests PRIVATE -O0)
set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
