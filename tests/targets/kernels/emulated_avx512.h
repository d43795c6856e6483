/* The AVX-512 intrinsics that the kernels use, from SIMDe, for CPUs and emulators that lack them. */
#define OFR_EMULATED_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* Older versions of SIMDe lack these, misname them, or do not fuse. */
#undef _mm512_floor_ps
#undef _mm512_cvtps_epi32
#undef _mm512_fmadd_ps
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define EACH_OF_16(type, formula)                                                                                      \
    ({                                                                                                                 \
        type result;                                                                                                   \
        for (int i = 0; i < 16; i++) result[i] = formula;                                                              \
        result;                                                                                                        \
    })
#define _mm512_floor_ps(x) EACH_OF_16(f32v, __builtin_floorf(x[i]))
#define _mm512_cvtps_epi32(x) EACH_OF_16(i32v, __builtin_fabsf(x[i]) < 0x1p31f ? (int)__builtin_rintf(x[i]) : INT32_MIN)
#undef _mm512_maddubs_epi16
#undef _mm512_test_epi32_mask
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_test_epi32_mask simde_mm512_test_epi32_mask
#define _mm512_fmadd_ps(a, b, c) EACH_OF_16(f32v, __builtin_fmaf(a[i], b[i], c[i]))
