# What `cmake --install` and the Python wheel hold. Every installed path is relative, so the result can be moved.

if(NOT CMAKE_INSTALL_LIBDIR)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The licences of what is compiled into our binaries.
function(lockstep_install_licences folder)
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${folder})
  foreach(package libboost-dev libboost1.81-dev libcli11-dev libfmt-dev libjpeg62-turbo-dev libjpeg-turbo8-dev
                  libpcre2-dev libpng-dev libssl-dev libutf8proc-dev libwebp-dev
                  libxxhash-dev nlohmann-json3-dev zlib1g-dev)
    if(EXISTS /usr/share/doc/${package}/copyright)
      file(REAL_PATH /usr/share/doc/${package}/copyright licence)
      install(FILES ${licence} DESTINATION ${folder}/third-party RENAME ${package})
    endif()
  endforeach()
endfunction()

if(SKBUILD)
  # A wheel cannot hold the links that a versioned library needs.
  set_property(TARGET lockstep_library PROPERTY SOVERSION)
  install(TARGETS lockstep_library LIBRARY DESTINATION lockstep)
  install(TARGETS lockstep RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  lockstep_install_licences(${SKBUILD_METADATA_DIR}/licenses)
  return()
endif()

install(TARGETS lockstep)
install(TARGETS lockstep_library EXPORT LockstepTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/lockstep TYPE INCLUDE)
install(DIRECTORY docs deploy examples TYPE DOC PATTERN __pycache__ EXCLUDE)
install(FILES README.md TYPE DOC)
lockstep_install_licences(${CMAKE_INSTALL_DOCDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
install(EXPORT LockstepTargets NAMESPACE Lockstep:: FILE LockstepConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/lockstep.pc.in lockstep.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The Python package as links, so that PYTHONPATH=build/python imports it without a second build.
file(GLOB python_files CONFIGURE_DEPENDS python/lockstep/*.py python/lockstep/py.typed)
file(REMOVE_RECURSE ${PROJECT_BINARY_DIR}/python)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/lockstep)
foreach(file IN LISTS python_files ITEMS ${PROJECT_BINARY_DIR}/lib/liblockstep.so)
  get_filename_component(name ${file} NAME)
  file(CREATE_LINK ${file} ${PROJECT_BINARY_DIR}/python/lockstep/${name} SYMBOLIC)
endforeach()
