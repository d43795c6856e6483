/* What printed kernels and scalar.h need, in CUDA C++ as NVRTC takes it: with no headers. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
#define INT64_MIN (-9223372036854775807LL - 1)
#define ofr_inf() __uint_as_float(0x7f800000u)
#define ofr_nan(payload) __uint_as_float(0x7fc00000u)

#define OFR_KERNEL extern "C" __global__
#define OFR_GLOBAL
#define OFR_RESTRICT __restrict__
#define OFR_SCALAR static __device__ __forceinline__
#define OFR_BITCAST(from, to, value) OFR_AS_##to(value)
#define OFR_AS_float __uint_as_float
#define OFR_AS_uint32_t __float_as_uint

#define OFR_BLOCK(dimension) (int64_t)blockIdx.dimension
#define OFR_BLOCKS(dimension) (int64_t)gridDim.dimension
#define OFR_THREAD(dimension) (int64_t)threadIdx.dimension
#define OFR_THREADS(dimension) (int64_t)blockDim.dimension

typedef uint16_t ofr_half;

OFR_SCALAR float ofr_load_half(int64_t at, const ofr_half *from) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(from[at]));
    return x;
}

OFR_SCALAR void ofr_store_half(float x, int64_t at, ofr_half *to) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to[at]) : "f"(x));
}

OFR_SCALAR float ofr_round_half_float32(float x) {
    ofr_half bits;
    ofr_store_half(x, 0, &bits);
    return ofr_load_half(0, &bits);
}

OFR_SCALAR float ofr_round_half_float64(double x) {
    ofr_half bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
    return ofr_load_half(0, &bits);
}
