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
set(tightbit_cpu_family portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(tightbit_cpu_family x86)
  set(avx2 -mavx2 -mfma -mf16c)
  tightbit_add_instruction_set(avx2 ${avx2})
  set_property(SOURCE ${cpu_folder}/isa/targets.cpp PROPERTY COMPILE_DEFINITIONS TIGHTBIT_WITH_AVX)
endif()
if(tightbit_cpu_family STREQUAL "x86" AND TIGHTBIT_AVX512)
  # GCC 12 warns of the undefined vectors inside its own AVX-512 intrinsics.
  set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  tightbit_add_instruction_set(avx512_vnni ${avx512_vnni})
  tightbit_add_instruction_set(avx512 ${avx512_vnni} -mavx512bf16 -mavx512vbmi)
  set_property(SOURCE ${cpu_folder}/isa/targets.cpp APPEND PROPERTY COMPILE_DEFINITIONS TIGHTBIT_WITH_AVX512)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(tightbit_cpu_family arm)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Two of GCC's passes hoist loads until they spill. Its last scheduling pass still spaces loads
    # from their uses, for cores that run in order, if registers are renamed first.
    set(neon -fno-schedule-insns -fno-code-hoisting -frename-registers)
  endif()
  tightbit_add_instruction_set(neon ${neon})
  tightbit_add_instruction_set(neon_dotprod ${neon} -march=armv8.2-a+dotprod)
  tightbit_add_instruction_set(neon_i8mm ${neon} -march=armv8.2-a+dotprod+i8mm)
  set_property(SOURCE ${cpu_folder}/isa/targets.cpp PROPERTY COMPILE_DEFINITIONS TIGHTBIT_WITH_NEON)
endif()
target_sources(tightbit PRIVATE ${cpu_folder}/isa/${tightbit_cpu_family}/detect.cpp)
