include(CMakeFindDependencyMacro)

if(NOT TARGET Eigen3::Eigen)
  # No version request takes both: `3.4` rejects Eigen 5, and `3.4...5` rejects 3.4.0.
  find_dependency(Eigen3 NO_MODULE)
  if(Eigen3_VERSION VERSION_LESS 3.4)
    set(fakequant_FOUND FALSE)
    set(fakequant_NOT_FOUND_MESSAGE
      "fakequant needs Eigen 3.4 or later, but ${Eigen3_DIR} has ${Eigen3_VERSION}")
    return()
  endif()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/fakequantTargets.cmake)

# A project with no C++, such as one of CUDA alone, could not build it.
if(CMAKE_CXX_COMPILER_LOADED AND NOT TARGET fakequant::compiled)
  include(${CMAKE_CURRENT_LIST_DIR}/compiled.cmake)
  get_target_property(fakequant_include_dir fakequant::fakequant INTERFACE_INCLUDE_DIRECTORIES)
  fakequant_add_compiled(${fakequant_include_dir})
  unset(fakequant_include_dir)
endif()
