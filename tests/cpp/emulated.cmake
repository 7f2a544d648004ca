# The tests of an aarch64 build under QEMU, on a processor for each target. Each processor runs the
# target that it is the oldest to have, so an instruction that is too new for it faults.
option(TIGHTBIT_SWEEPS "Under QEMU, also run the longest tests and the portable target" OFF)

set(left_out "")
if(NOT TIGHTBIT_SWEEPS)
  # These take most of the time. The sweeps run the same kernels as the other tests.
  set(left_out */portable Blocks.*Shapes* Blocks.ALargeOutput* Codec.StaticScales* Experts.EachGroup*
    Gguf.Searches* Linear.EveryTileAndTail* Linear.BlockScales* Linear.EachValueOfOneToken*
    Linear.OneTokenOfAnyRange*)
endif()

# Any further arguments are more tests to leave out.
function(tightbit_test_on processor target tests)
  list(APPEND left_out ${ARGN})
  list(JOIN left_out : others)
  add_test(NAME Emulated.${processor}
    COMMAND tightbit_tests --gtest_brief=1 --gtest_filter=${tests}-${others})
  set_tests_properties(Emulated.${processor} PROPERTIES
    ENVIRONMENT "QEMU_CPU=${processor};TIGHTBIT_TEST_TARGET=${target}")
endfunction()

# The later targets differ from `neon` only in their integer products.
function(tightbit_test_products_on processor target)
  tightbit_test_on(${processor} ${target}
    Targets.*:Linear.*/${target}:Experts.*/${target}:Decoder.*/${target})
endfunction()

tightbit_test_on(cortex-a53 neon * */neon_*)
tightbit_test_products_on(neoverse-n1 neon_dotprod)
tightbit_test_products_on(max neon_i8mm)

# Another compiler may spill, and still be right. So only this build, whose compiler is known, asks.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_test(NAME Microkernels.DoNotSpill
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-spills $<TARGET_FILE:tightbit>)
  set_tests_properties(Microkernels.DoNotSpill PROPERTIES ENVIRONMENT OBJDUMP=${CMAKE_OBJDUMP})
endif()
