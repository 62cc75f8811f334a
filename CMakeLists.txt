cmake_minimum_required(VERSION 3.16)
project(octattention_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/CompressedCloud.msg msg/Datagram.msg msg/SweepQuality.msg msg/Weights.msg
  DEPENDENCIES std_msgs)

# The message generator owns the Python package and its top-level __init__.py, so
# ament_python_install_package would clash with it. Our modules go in beside its own.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
  "${PROJECT_NAME}/*.py" "${PROJECT_NAME}/*.safetensors" "${PROJECT_NAME}/*LICENSE"
  "${PROJECT_NAME}/*.oct")
list(REMOVE_ITEM sources "${PROJECT_NAME}/__init__.py")
foreach(source IN LISTS sources)
  get_filename_component(directory "${source}" DIRECTORY)
  install(FILES "${source}" DESTINATION "${PYTHON_INSTALL_DIR}/${directory}")
endforeach()

install(PROGRAMS scripts/encoder_node scripts/decoder_node scripts/sensor_node
  DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS scripts/octattention DESTINATION bin)
install(DIRECTORY launch config DESTINATION share/${PROJECT_NAME} PATTERN "__pycache__" EXCLUDE)

# The kernels are compiled for this CPU and cached beside the installed modules, so a staged install
# (DESTDIR) or a cross build skips this. After a failure, the first start compiles them instead.
option(COMPILE_KERNELS "Compile the codec's kernels at install time" ON)
if(COMPILE_KERNELS AND NOT CMAKE_CROSSCOMPILING)
  install(CODE "
    if(\"\$ENV{DESTDIR}\" STREQUAL \"\")
      message(STATUS \"Compiling the codec's kernels\")
      set(ENV{PYTHONPATH} \"\${CMAKE_INSTALL_PREFIX}/${PYTHON_INSTALL_DIR}:\$ENV{PYTHONPATH}\")
      execute_process(COMMAND \"\${CMAKE_INSTALL_PREFIX}/bin/octattention\" compile
        RESULT_VARIABLE status ERROR_VARIABLE errors)
      if(status)
        message(WARNING \"`octattention compile` failed; run it before the first start:\\n\${errors}\")
      endif()
    endif()")
endif()

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(pytest test TIMEOUT 900)
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
