/* What printed kernels and scalar.h need, in OpenCL C 1.2. */
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#else
/* Kernels that compute in float64 are refused on such a device. The float32 helpers are exact in float too. */
#define double float
#endif

typedef char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;
#define INT64_MIN LONG_MIN
#define ofr_inf() INFINITY
#define ofr_nan(payload) NAN

#define OFR_KERNEL __kernel
#define OFR_GLOBAL __global
#define OFR_RESTRICT restrict
#define OFR_SCALAR static inline
#define OFR_BITCAST(from, to, value) as_##to((from)(value))
#define as_uint32_t as_uint

enum { OFR_x, OFR_y, OFR_z };
#define OFR_BLOCK(dimension) (int64_t)get_group_id(OFR_##dimension)
#define OFR_BLOCKS(dimension) (int64_t)get_num_groups(OFR_##dimension)
#define OFR_THREAD(dimension) (int64_t)get_local_id(OFR_##dimension)
#define OFR_THREADS(dimension) (int64_t)get_local_size(OFR_##dimension)

/* Every device can load and store halves, even one that cannot compute with them. */
#define ofr_half half
#define ofr_load_half vload_half
#define ofr_store_half vstore_half_rte
#define OFR_ROUND_HALF(name, T)                                                                                        \
    OFR_SCALAR float ofr_round_half_##name(T x) {                                                                      \
        ushort bits;                                                                                                   \
        vstore_half_rte(x, 0, (half *)&bits);                                                                          \
        return vload_half(0, (const half *)&bits);                                                                     \
    }
OFR_ROUND_HALF(float32, float)
OFR_ROUND_HALF(float64, double)
