add_executable(engine_tests
  cluster.cpp
  harness.cpp
  memory_network.cpp
  collectives_test.cpp
  hooks_test.cpp
  kernels_test.cpp
  matching_test.cpp
  messages_test.cpp
  stopping_test.cpp
)
target_link_libraries(engine_tests PRIVATE engine)
# Compiling the tests takes longer than running them.
target_compile_options(engine_tests PRIVATE -O0)
set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
