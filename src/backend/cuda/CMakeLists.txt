set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake before 3.25.2 does not know it.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE hopper_kernels CONFIGURE_DEPENDS wgmma_*.cu)
set(shared_kernels ${kernels})
list(REMOVE_ITEM shared_kernels ${hopper_kernels})

lockstep_library(cuda RECURSE LINK lockstep_sampling lockstep_backend_common lockstep_backend lockstep_formats
  lockstep_base CUDA::cudart_static)
target_sources(lockstep_cuda PRIVATE ${kernels})
target_compile_options(lockstep_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)  # Tensor maps are aligned to 128.
# -fmad=false keeps the compiler from rounding two copies of one formula differently.
target_compile_options(lockstep_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-gencode=arch=compute_90a,code=sm_90a;-Xfatbin=-compress-all>")
set_source_files_properties(${shared_kernels} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_120a,code=sm_120a")
set_target_properties(lockstep_cuda PROPERTIES
  CUDA_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/tools/refuse-serial-wgmma;${CMAKE_CUDA_COMPILER_LAUNCHER}")
