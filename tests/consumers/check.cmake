# Delivers the library by ROUTE, then builds and runs PROGRAM in MODE, all in the folder WORK.
cmake_minimum_required(VERSION 3.18)

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${WORK} RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${ARGN}: ${status}")
  endif()
endfunction()

set(settings -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER} -DEigen3_DIR=${Eigen3_DIR}
    --no-warn-unused-cli)

file(REMOVE_RECURSE ${WORK})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/ DESTINATION ${WORK}/consumer)
file(COPY ${SOURCE}/CMakeLists.txt ${SOURCE}/LICENSE ${SOURCE}/cmake ${SOURCE}/include
     DESTINATION ${WORK}/source)
set(location ${WORK}/source)

if(ROUTE STREQUAL git)
  set(git git -C source -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=0)
  run(${git} init --quiet)
  run(${git} add .)
  run(${git} commit --quiet -m release)
  run(${git} branch release)
  set(location file://${location})
elseif(NOT ROUTE STREQUAL subdirectory)
  run(${CMAKE_COMMAND} -S source -B library ${settings})
  if(ROUTE STREQUAL cpack)
    run(${CPACK} --config library/CPackConfig.cmake -C Debug)
    run(${CMAKE_COMMAND} -E tar xf fakequant-${VERSION}.tar.gz)
  else()
    run(${CMAKE_COMMAND} --install library --prefix fakequant-${VERSION})
  endif()
  # The package has to work when it is moved, and when its sources are gone.
  set(location ${WORK}/moved)
  file(RENAME ${WORK}/fakequant-${VERSION} ${location})
  file(REMOVE_RECURSE ${WORK}/source ${WORK}/library)
endif()

# The other tests have optimized kernels, which take twice as long to build.
run(${CMAKE_COMMAND} -S consumer -B build ${settings} -DFAKEQUANT_KERNEL_OPTIMIZATION=-O0
    -DROUTE=${ROUTE} -DLOCATION=${location} -DPROGRAM=${PROGRAM} -DMODE=${MODE})
run(${CMAKE_COMMAND} --build build --config Debug -j 1)
run(${CMAKE_COMMAND} -E chdir build ${CMAKE_CTEST_COMMAND} -C Debug --verbose --no-tests=error)
