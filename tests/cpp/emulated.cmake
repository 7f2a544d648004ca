# The tests of an aarch64 build under QEMU, on a processor for each target. Each processor runs the
# target that it is the oldest to have, so an instruction that is too new for it faults.
option(TIGHTBIT_SWEEPS "Under QEMU, run every test on every target that a processor has" OFF)

# These take most of the time, and run the same kernels as the other tests.
set(sweeps Blocks.LargeShapes* Blocks.ALargeOutput* Codec.StaticScales* Experts.EachGroup*
  Gguf.Searches* Linear.EveryTileAndTail* Linear.BlockScales* Linear.EachValueOfOneToken*
  Linear.OneTokenOfAnyRange*)
list(JOIN sweeps : sweeps)

function(tightbit_test_on processor target filter)
  if(TIGHTBIT_SWEEPS)
    set(filter *)
  endif()
  add_test(NAME Emulated.${processor} COMMAND tightbit_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(Emulated.${processor} PROPERTIES TIMEOUT 7200
    ENVIRONMENT "QEMU_CPU=${processor};TIGHTBIT_TEST_TARGET=${target}")
endfunction()

tightbit_test_on(cortex-a53 neon "*-*/portable:*/neon_*:${sweeps}")
# The later targets differ from `neon` only in their integer products.
foreach(target neon_dotprod neon_i8mm)
  set(${target} "Targets.*:Linear.*/${target}:Experts.*/${target}:Decoder.*/${target}-${sweeps}")
endforeach()
tightbit_test_on(neoverse-n1 neon_dotprod ${neon_dotprod})
tightbit_test_on(max neon_i8mm ${neon_i8mm})

# Another compiler may spill, and still be right. So only this build, whose compiler is known, asks.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_test(NAME Microkernels.DoNotSpill
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-spills $<TARGET_FILE:tightbit>)
  set_tests_properties(Microkernels.DoNotSpill PROPERTIES ENVIRONMENT OBJDUMP=${CMAKE_OBJDUMP})
endif()
