# Read by the bindings' build, after its project(). See dist.py.

# Half of the compile, and nothing calls it. The bindings force it on in the cache, which a plain
# variable hides.
set(LLAMA_BUILD_COMMON OFF)

# Windows has Visual C++'s libraries only if some other program brought them.
if(MSVC)
    set(CMAKE_INSTALL_SYSTEM_RUNTIME_DESTINATION llama_cpp/lib)
    set(CMAKE_INSTALL_OPENMP_LIBRARIES ON)
    include(InstallRequiredSystemLibraries)
endif()
