set(cpu_folder ${CMAKE_CURRENT_LIST_DIR})
file(GLOB cpu_sources CONFIGURE_DEPENDS ${cpu_folder}/*/*.cpp)
target_sources(tightbit PRIVATE ${cpu_sources})

# Only these files are built for more than the baseline processor.
function(tightbit_add_instruction_set name)
  set(stem ${cpu_folder}/isa/*/${name})
  file(GLOB files CONFIGURE_DEPENDS ${stem}.cpp ${stem}_gguf_*.cpp ${stem}_fused.cpp)
  target_sources(tightbit PRIVATE ${files})
  # Under -fno-inline a shared function that is not TB_INLINE leaves a copy, which a test then finds.
  set_property(SOURCE ${files} PROPERTY COMPILE_OPTIONS ${ARGN} $<$<BOOL:${TIGHTBIT_SANITIZE}>:-fno-inline>)
endfunction()

tightbit_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(tightbit_has_avx ON)
  set(avx2 -mavx2 -mfma -mf16c)
  tightbit_add_instruction_set(avx2 ${avx2})
  set_property(SOURCE ${cpu_folder}/isa/targets.cpp PROPERTY COMPILE_DEFINITIONS TIGHTBIT_WITH_AVX)
endif()
if(tightbit_has_avx AND TIGHTBIT_AVX512)
  # GCC 12 warns of the undefined vectors inside its own AVX-512 intrinsics.
  set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  tightbit_add_instruction_set(avx512_vnni ${avx512_vnni})
  tightbit_add_instruction_set(avx512 ${avx512_vnni} -mavx512bf16 -mavx512vbmi)
  set_property(SOURCE ${cpu_folder}/isa/targets.cpp APPEND PROPERTY COMPILE_DEFINITIONS TIGHTBIT_WITH_AVX512)
endif()
