#pragma once

// TB_INLINE always inlines, so that a function shared by files built for different instruction
// sets leaves no copy behind for the linker to hand to the wrong one. TB_HD adds "on the GPU too".
#ifdef __CUDACC__
#define TB_INLINE __forceinline__
#define TB_HD __host__ __device__ __forceinline__
#else
#define TB_INLINE inline __attribute__((always_inline))
#define TB_HD TB_INLINE
#endif

// Goes before a TB_HD template that calls its argument, which may exist on one side only.
#ifdef __NVCC__
#define TB_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define TB_CALLS_EITHER_SIDE
#endif

/// TB_INLINE for a lambda. It goes after the parameters.
#define TB_INLINE_LAMBDA __attribute__((always_inline))
