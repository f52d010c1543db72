set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake before 3.25.2 does not know it.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE hopper_kernels CONFIGURE_DEPENDS wgmma_*.cu)
set(shared_kernels ${kernels})
list(REMOVE_ITEM shared_kernels ${hopper_kernels})
set(has_hopper 1)
if(NOT "90" IN_LIST gpu_targets)
  set(has_hopper 0)
  set(kernels ${shared_kernels})
endif()

lockstep_library(cuda RECURSE LINK lockstep_sampling lockstep_backend_common lockstep_backend lockstep_formats
  lockstep_base CUDA::cudart_static)
target_sources(lockstep_cuda PRIVATE ${kernels})
target_compile_options(lockstep_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)  # Tensor maps are aligned to 128.
# -fmad=false keeps the compiler from rounding two copies of one formula differently.
target_compile_options(lockstep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xfatbin=-compress-all>")
set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${gencode_90}")
foreach(target IN LISTS gpu_targets)
  set_property(SOURCE ${shared_kernels} APPEND PROPERTY COMPILE_OPTIONS "${gencode_${target}}")
endforeach()
set_source_files_properties(runtime/features.cc PROPERTIES COMPILE_DEFINITIONS "LOCKSTEP_GPUS=\"${gpu_words}\"")
set_source_files_properties(without_hopper.cc PROPERTIES COMPILE_DEFINITIONS "LOCKSTEP_HAS_HOPPER=${has_hopper}")
set_target_properties(lockstep_cuda PROPERTIES
  CUDA_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/tools/refuse-serial-wgmma;${CMAKE_CUDA_COMPILER_LAUNCHER}")
