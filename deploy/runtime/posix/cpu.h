/* What differs between architectures. */
#ifndef OFFRAMP_CPU_H
#define OFFRAMP_CPU_H

#include <stdint.h>

/* Fails, naming them, if this CPU lacks features that are `needed`, a list with spaces between.
 * Where a process must ask for their registers, this asks. */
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
#elif defined(__arm__)
#define OFR_FLOAT_MODE (1 << 24) /* FPSCR: flush to zero */

static inline uint64_t ofr_float_mode(void) {
    uint32_t mode;
    __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
    return mode;
}
static inline void ofr_set_float_mode(uint64_t mode) {
    __asm__ volatile("vmsr fpscr, %0" : : "r"((uint32_t)mode) : "memory");
}
static inline void ofr_pause(void) { __asm__ volatile("yield"); }
#elif defined(__riscv)
#define OFR_FLOAT_MODE 0 /* frm: to nearest. RISC-V has no traps, and cannot flush denormals. */

static inline uint64_t ofr_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("frrm %0" : "=r"(mode));
    return mode;
}
static inline void ofr_set_float_mode(uint64_t mode) { __asm__ volatile("fsrm %0" : : "r"(mode) : "memory"); }
/* Zihintpause's `pause`, which a core without it runs as a fence that orders nothing. */
static inline void ofr_pause(void) { __asm__ volatile(".4byte 0x0100000F"); }
#else
#error "Offramp's runtime is for x86-64, AArch64, 32-bit Arm and RISC-V"
#endif

/* Returns the mode to put back afterwards. */
static inline uint64_t ofr_enter_float_mode(void) {
    uint64_t previous = ofr_float_mode();
    ofr_set_float_mode(OFR_FLOAT_MODE);
    return previous;
}

#endif
