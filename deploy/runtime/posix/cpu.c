#include "posix/cpu.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the kernel preserves, as XCR0 lists them. */
enum { YMM_SAVED = 0x06, ZMM_SAVED = 0xE6, TMM_SAVED = 0x60000 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* of arch_prctl */

static const struct feature {
    const char *name;
    unsigned leaf, word, bit, saved;
} features[] = {
    {"avx", 1, ECX, bit_AVX, YMM_SAVED},
    {"fma", 1, ECX, bit_FMA, YMM_SAVED},
    {"f16c", 1, ECX, bit_F16C, YMM_SAVED},
    {"movbe", 1, ECX, bit_MOVBE, 0},
    {"bmi1", 7, EBX, bit_BMI, 0},
    {"bmi2", 7, EBX, bit_BMI2, 0},
    {"avx2", 7, EBX, bit_AVX2, YMM_SAVED},
    {"avx512f", 7, EBX, bit_AVX512F, ZMM_SAVED},
    {"avx512bw", 7, EBX, bit_AVX512BW, ZMM_SAVED},
    {"avx512cd", 7, EBX, bit_AVX512CD, ZMM_SAVED},
    {"avx512dq", 7, EBX, bit_AVX512DQ, ZMM_SAVED},
    {"avx512vl", 7, EBX, bit_AVX512VL, ZMM_SAVED},
    {"avx512_vnni", 7, ECX, bit_AVX512VNNI, ZMM_SAVED},
    {"amx_tile", 7, EDX, 1u << 24, TMM_SAVED},
    {"amx_int8", 7, EDX, 1u << 25, TMM_SAVED},
};

static unsigned cpuid_word(unsigned leaf, unsigned word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, 0, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static bool is_present(const struct feature *feature) {
    unsigned saved = 0;
    if (cpuid_word(1, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return (cpuid_word(feature->leaf, feature->word) & feature->bit) && (saved & feature->saved) == feature->saved;
}

/* Linux kills a process that uses the matrix registers without asking first. */
static int ask_for_registers(const char *needed) {
    if (!strstr(needed, "amx_tile") || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return 0;
    return ofr_fail("the model was compiled for AMX, and Linux refuses this process its registers, as it does in some "
                    "sandboxes and where a signal stack is small; compile it again with the target x86-64-vnni");
}
#else
#include <sys/auxv.h>

/* The bits are those of Linux's asm/hwcap.h for each architecture. */
static const struct feature {
    const char *name;
    unsigned long word, bit;
} features[] = {
#if defined(__aarch64__)
    {"asimd", AT_HWCAP, 1},
    {"asimddp", AT_HWCAP, 20},
    {"i8mm", AT_HWCAP2, 13},
#elif defined(__arm__)
    {"neon", AT_HWCAP, 12},
    {"vfpv4", AT_HWCAP, 16},
#else
    {"v", AT_HWCAP, 'V' - 'A'},
#endif
};

#if defined(__riscv)
/* Vendors' kernels also report V for the draft 0.7.1, whose instructions differ. The draft has no tail or mask policy,
 * so it cannot set the bits of vtype that ask for them. This file is built without V, hence the encoding. */
static bool is_ratified(void) {
    long vtype;
    __asm__ volatile(".4byte 0x0C0072D7\n" /* vsetvli t0, zero, e8, m1, ta, ma */
                     "csrr %0, 0xC21"
                     : "=r"(vtype)
                     :
                     : "t0");
    return vtype == 0xC0;
}
#else
static bool is_ratified(void) { return true; }
#endif

static bool is_present(const struct feature *feature) {
    return (getauxval(feature->word) >> feature->bit & 1) && is_ratified();
}

static int ask_for_registers(const char *needed) { return 0; }
#endif

static bool has_feature(const char *name, size_t length) {
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (!strncmp(features[i].name, name, length) && !features[i].name[length]) return is_present(&features[i]);
    return false;
}

int ofr_check_cpu(const char *target, const char *needed) {
    char missing[256] = "";
    for (const char *name = needed; *name; name += strspn(name, " ")) {
        size_t length = strcspn(name, " "), used = strlen(missing);
        if (!has_feature(name, length))
            snprintf(missing + used, sizeof missing - used, "%s%.*s", used ? ", " : "", (int)length, name);
        name += length;
    }
    if (!*missing) return ask_for_registers(needed);
    if (!strcmp(missing, "v")) strcpy(missing, "version 1.0 of the vector extension, v");
    return ofr_fail("the model was compiled for the target %s, and this CPU lacks %s; "
                    "compile it again with a target that this CPU runs",
                    target, missing);
}
