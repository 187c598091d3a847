cmake_minimum_required(VERSION 3.26)
project(jaxgrad LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

function(ask_toolchain question answer)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/toolchain.py" ${question}
                  OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${answer} "${output}" PARENT_SCOPE)
endfunction()

# An isolated build unpacks jaxlib to a new folder each time. A copy that changes only with its contents spares a rebuild.
ask_toolchain(xla-include xla_include)
foreach(header api.h c_api.h ffi.h)
  configure_file("${xla_include}/xla/ffi/api/${header}" "include/xla/ffi/api/${header}" COPYONLY)
endforeach()
include_directories(src)
include_directories(SYSTEM "${PROJECT_BINARY_DIR}/include")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi;-ffp-contract=fast;-fno-math-errno;-fno-trapping-math;-fwrapv>")

if(DEFINED ENV{JAXGRAD_SANITIZE})
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=address,undefined)
endif()

set(families rnn graph conv dropout)
list(TRANSFORM families REPLACE "(.+)" "src/\\1/binding.cc" OUTPUT_VARIABLE bindings)
list(TRANSFORM families REPLACE "(.+)" "src/\\1/cpu/kernels.cc" OUTPUT_VARIABLE cpu_kernels)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_DOMAIN jaxgrad
                    src/module.cc src/common/cpu/isa.cc src/rnn/planner.cc src/rnn/traced_binding.cc
                    src/graph/pair_binding.cc ${bindings})
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION jaxgrad/_ffi)
# Traced steps are compiled at run time, around the same headers.
install(DIRECTORY src/common src/rnn DESTINATION jaxgrad/_ffi/include FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh")

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ${cpu_kernels})
  target_compile_definitions(cpu_${isa} PRIVATE JAXGRAD_ISA=k${isa})
  target_compile_options(cpu_${isa} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE cpu_${isa})
endfunction()

add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(Avx2 -mavx2 -mfma)
  add_cpu_kernels(Avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

ask_toolchain(nvcc nvcc)
if(NOT nvcc)
  message(STATUS "jaxgrad: building the CPU kernels only")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES "80-real;90a-real;90-virtual")
if(DEFINED ENV{JAXGRAD_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{JAXGRAD_CUDA_ARCHITECTURES}")
endif()
# The toolkit on PyPI keeps its libraries in lib/, where its nvcc does not look.
cmake_path(SET cuda_libraries NORMALIZE "${nvcc}/../../lib")
set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_FLAGS_INIT "-L${cuda_libraries}")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# The module was declared before there was a default to inherit.
set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

function(add_cuda_kernels name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_cuda_kernels(cuda_kernels src/common/cuda/device.cu src/graph/cuda/aggregate.cu src/graph/cuda/map.cu
                 src/graph/cuda/sort.cu
                 src/conv/cuda/banded.cu src/conv/cuda/basis.cu src/conv/cuda/direct.cu src/conv/cuda/dynamic.cu
                 src/conv/cuda/lightweight.cu
                 src/dropout/cuda/launch.cu src/rnn/cuda/schedules.cu)

file(STRINGS src/rnn/cells.h cells REGEX "^#define JAXGRAD_CELLS")
string(REGEX MATCHALL "[A-Z][a-z]+" cells "${cells}")
foreach(cell ${cells})
  add_cuda_kernels(cuda_rnn_${cell} src/rnn/cuda/launch.cu)
  target_compile_definitions(cuda_rnn_${cell} PRIVATE JAXGRAD_CELL=${cell})
endforeach()

string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(_native PRIVATE JAXGRAD_CUDA="${architectures}")
target_link_directories(_native PRIVATE "${cuda_libraries}")
# Keeps the static CUDA runtime from meeting another in the same process.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")

list(TRANSFORM cells PREPEND cuda_rnn_)
foreach(tool time_plans run_schedules)
  add_executable(${tool} EXCLUDE_FROM_ALL tools/${tool}.cu src/rnn/planner.cc src/rnn/cuda/schedules.cu src/common/cuda/device.cu)
  target_compile_options(${tool} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(${tool} PRIVATE ${cells})
endforeach()
