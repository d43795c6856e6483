/* Firmware for QEMU's boards that runs a library on the host's orders. emulation.py is the other end.
 *
 * An order is three words on QEMU's standard input: what to do, an index or offset, and a count. It reaches the host
 * through semihosting, as Arm's "Semihosting for AArch32 and AArch64" describes. */
#include <stdint.h>

#include "library.h"

enum order { RESET, WRITE_INPUT, READ_OUTPUT, READ_ARENA, RUN, RUN_STEP, SPIN };
enum { SYS_OPEN = 1, SYS_WRITE0 = 4, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18 };
enum { OPEN_TO_READ = 1, OPEN_TO_WRITE = 5, STOPPED_NORMALLY = 0x20026, STOPPED_BY_ERROR = 0x20023 };

#define SYSTEM_REGISTER(offset) (*(volatile uint32_t *)(0xE000E000 + (offset)))
#define SYST_CSR SYSTEM_REGISTER(0x010)
#define SYST_RVR SYSTEM_REGISTER(0x014)
#define SYST_CVR SYSTEM_REGISTER(0x018)
#define CCR SYSTEM_REGISTER(0xD14)
#define CPACR SYSTEM_REGISTER(0xD88)

#define PATTERN 0xA55A3CC3u
#define GUARD_WORDS 256
#define STACK_WORDS 16384

/* The arena starts full of the pattern, and between guards of it. */
static volatile struct {
    _Alignas(16) uint32_t before[GUARD_WORDS], arena[LIBRARY_ARENA_BYTES / 4], after[GUARD_WORDS];
} memory;
static _Alignas(8) volatile uint32_t stack[STACK_WORDS];
static volatile uint32_t wraps; /* of SysTick's 24 bits */

static uint32_t ask_host(uint32_t operation, const void *argument) {
    register uint32_t result __asm__("r0") = operation;
    register const void *block __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
    return result;
}

static _Noreturn void stop(const char *complaint) {
    if (complaint) ask_host(SYS_WRITE0, complaint);
    for (;;) ask_host(SYS_EXIT, (void *)(complaint ? STOPPED_BY_ERROR : STOPPED_NORMALLY));
}

/* A pipe may take or give fewer bytes than asked. One that gives none has been closed. */
static void transfer(uint32_t operation, uint32_t file, const void *data, uint32_t bytes) {
    const uint32_t end = (uint32_t)data + bytes;
    for (uint32_t left; bytes; bytes = left)
        if ((left = ask_host(operation, (uint32_t[]){file, end - bytes, bytes})) >= bytes) stop(0);
}

static uint64_t ticks(void) {
    uint32_t high, low;
    do high = wraps, low = SYST_CVR;
    while (high != wraps);
    return ((uint64_t)high << 24) + (-low & 0xFFFFFF);
}

/* Two instructions a turn, by which the host learns what a tick is worth. */
static int spin(void *arena, int turns) {
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(turns) : : "cc");
    return 0;
}

static int run(void *arena, int step) { return LIBRARY(run)(arena); }

static struct outcome {
    int32_t status;
    uint32_t stack_bytes;
    uint64_t ticks;
} __attribute__((noinline)) measure(int (*work)(void *, int), int argument) {
    uintptr_t top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    const uint64_t start = ticks();
    const int status = work((void *)memory.arena, argument);
    const uint64_t taken = ticks() - start;
    for (int i = 0; i < GUARD_WORDS; i++)
        if (memory.before[i] != PATTERN || memory.after[i] != PATTERN) stop("the library wrote outside its arena");
    const volatile uint32_t *lowest = stack;
    while (*lowest == PATTERN) lowest++;
    if (lowest == stack) stop("the library overran its stack");
    return (struct outcome){status, top - (uintptr_t)lowest, taken};
}

static __attribute__((noinline)) _Noreturn void serve(void) {
    const uint32_t in = ask_host(SYS_OPEN, (uint32_t[]){(uint32_t)"/dev/stdin", OPEN_TO_READ, 10});
    const uint32_t out = ask_host(SYS_OPEN, (uint32_t[]){(uint32_t)"/dev/stdout", OPEN_TO_WRITE, 11});
    void *arena = (void *)memory.arena;
    for (;;) {
        struct {
            uint32_t what, where, bytes;
        } order;
        transfer(SYS_READ, in, &order, sizeof order);
        switch (order.what) {
        case RESET: LIBRARY(reset)(arena); break;
        case WRITE_INPUT: transfer(SYS_READ, in, LIBRARY(input)(arena, (int)order.where), order.bytes); break;
        case READ_OUTPUT: transfer(SYS_WRITE, out, LIBRARY(output)(arena, (int)order.where), order.bytes); break;
        case READ_ARENA: transfer(SYS_WRITE, out, (uint8_t *)arena + order.where, order.bytes); break;
        default: {
            int (*work)(void *, int) = order.what == RUN ? run : order.what == SPIN ? spin : LIBRARY(run_step);
            const struct outcome outcome = measure(work, (int)order.where);
            transfer(SYS_WRITE, out, &outcome, sizeof outcome);
        }
        }
    }
}

/* Nothing here may use the FPU or Helium before they are on. */
_Noreturn void start(void) {
    CPACR |= 0xFu << 20;
    CCR |= 1u << 19; /* Armv8.1-M's cache for low-overhead loops; QEMU's older cores ignore it */
    __asm__ volatile("dsb\n isb" ::: "memory");
    for (volatile uint32_t *word = memory.before; word != memory.after + GUARD_WORDS; word++) *word = PATTERN;
    for (int i = 0; i < STACK_WORDS - 16; i++) stack[i] = PATTERN;
    SYST_RVR = 0xFFFFFF, SYST_CVR = 0;
    SYST_CSR = 7; /* on, with its interrupt, at the processor's clock */
    serve();
}

static void fault(void) { stop("the library caused a processor fault"); }
static void wrap(void) { wraps++; }

__attribute__((section(".vectors"), used)) static void (*const vectors[16])(void) = {
    (void (*)(void))(stack + STACK_WORDS), start, [2 ... 14] = fault, wrap};
