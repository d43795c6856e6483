/* What differs between x86-64 and AArch64. */
#ifndef OFFRAMP_CPU_H
#define OFFRAMP_CPU_H

#include <stdint.h>

/* Fails, naming them, if this CPU lacks features that are `needed`, a list with spaces between. */
int ofr_check_cpu(const char *target, const char *needed);

/* Models run with denormals flushed to zero, which would otherwise cost a hundred cycles each on many CPUs, rounding
 * to nearest and with no traps, whatever mode the application has chosen. */
#if defined(__x86_64__)
#include <xmmintrin.h>

#define OFR_FLOAT_MODE 0x9FC0 /* MXCSR: flush to zero, all exceptions masked, denormals are zero */

static inline uint64_t ofr_float_mode(void) { return _mm_getcsr(); }
static inline void ofr_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void ofr_pause(void) { _mm_pause(); }
#elif defined(__aarch64__)
#define OFR_FLOAT_MODE (1 << 24) /* FPCR: flush to zero */

static inline uint64_t ofr_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void ofr_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static inline void ofr_pause(void) { __asm__ volatile("yield"); }
#else
#error "Offramp's runtime is for x86-64 and AArch64"
#endif

/* Returns the mode to put back afterwards. */
static inline uint64_t ofr_enter_float_mode(void) {
    uint64_t previous = ofr_float_mode();
    ofr_set_float_mode(OFR_FLOAT_MODE);
    return previous;
}

#endif
