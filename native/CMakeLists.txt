cmake_minimum_required(VERSION 3.24)
project(ovswap_kernels LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "The kernels are for x86-64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

# OpenVINO's wheel holds its headers and libraries, and TBB's. Importing it would send telemetry.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -X utf8 -c
          "import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec('openvino').origin).parent.as_posix())"
  OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF8 COMMAND_ERROR_IS_FATAL ANY)
find_package(OpenVINO REQUIRED COMPONENTS Runtime PATHS "${wheel}/cmake" NO_DEFAULT_PATH)
find_library(tbb NAMES libtbb.so.12 tbb12 PATHS "${wheel}/libs" NO_DEFAULT_PATH REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(MSVC)
  add_compile_options(/W3 /fp:precise /utf-8 /permissive-)
  set(avx2_flags /arch:AVX2)
  set(avx_vnni_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
  set(avx512_vnni_flags /arch:AVX512)
else()
  # Fusing a product with a sum would make the builds round differently.
  add_compile_options(-Wall -Wextra -ffp-contract=off)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx_vnni_flags ${avx2_flags} -mavxvnni)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl)
  set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
endif()

add_library(kernels STATIC cpu.cpp multiply.cpp reference.cpp)
target_include_directories(kernels PUBLIC .)
target_include_directories(kernels SYSTEM PUBLIC "${wheel}/include")
target_compile_definitions(kernels PUBLIC __TBB_NO_IMPLICIT_LINKAGE NOMINMAX)
target_link_libraries(kernels PUBLIC "${tbb}")

function(add_vector_kernel name bits vnni)
  add_library(${name} OBJECT vector/kernel.cpp)
  target_compile_options(${name} PRIVATE ${${name}_flags})
  target_compile_definitions(${name} PRIVATE KERNEL=${name} KERNEL_NAME="${name}" VECTOR_BITS=${bits} VNNI=${vnni})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_vector_kernel(avx2 256 0)
add_vector_kernel(avx_vnni 256 1)
add_vector_kernel(avx512 512 0)
add_vector_kernel(avx512_vnni 512 1)

# It has no path to OpenVINO's libraries, because a worker has loaded them before it.
add_library(ovswap_kernels MODULE extension.cpp)
set_target_properties(ovswap_kernels PROPERTIES PREFIX "")
target_compile_definitions(ovswap_kernels PRIVATE IMPLEMENT_OPENVINO_EXTENSION_API OPENVINO_RELEASE="${OpenVINO_VERSION}")
target_link_libraries(ovswap_kernels PRIVATE kernels openvino::runtime)
install(TARGETS ovswap_kernels LIBRARY DESTINATION ovswap_kernels)
