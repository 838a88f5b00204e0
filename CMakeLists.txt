cmake_minimum_required(VERSION 3.18...3.30)
project(draftwood LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Exactness needs every tile to round alike, so the compiler may not fuse operations by itself.
add_compile_options(-ffp-contract=off -fno-math-errno)
include_directories(csrc)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/runtime/matrix.cpp csrc/runtime/pass.cpp
                    csrc/runtime/program.cpp csrc/runtime/thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra)

function(add_kernels name)
  add_library(${name} OBJECT csrc/isa/kernels.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS_TABLE=${name}_kernels KERNELS_NAME="${name}")
  target_compile_options(${name} PRIVATE -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86)
add_kernels(portable)
if(TARGETS_X86)
  add_compile_definitions(DRAFTWOOD_X86)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mprefer-vector-width=512)
endif()

install(TARGETS _native LIBRARY DESTINATION draftwood/backends)
