// Which variants this CPU can run.
#include "variant.h"

const struct variant *variant;

#ifdef __aarch64__

extern const struct variant variant_dotprod, variant_i8mm;

#ifdef __APPLE__
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static bool has_dot_product(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
#include <sys/auxv.h>

static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#endif

const struct variant *runnable_variant(const char *name) {
    if (!has_dot_product()) return NULL;
    if (!strcmp(name, "neon-dotprod")) return &variant_dotprod;
    return has_i8mm() && !strcmp(name, "neon-i8mm") ? &variant_i8mm : NULL;
}

#else

#include <cpuid.h>

extern const struct variant variant_avx2, variant_avx512;

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// This asks the CPU itself: built with Zig, __builtin_cpu_supports can deny that it has AVX2.
const struct variant *runnable_variant(const char *name) {
    // The registers that the system must save for a thread, as bits of XCR0.
    enum { AVX_STATE = 0x06, AVX512_STATE = 0xe6 };
    unsigned eax, ebx, ecx, edx, saved;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_F16C | bit_FMA))
        return NULL;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return NULL;
    if (!has_all(saved, AVX_STATE) || !has_all(ebx, bit_AVX2)) return NULL;
    if (!strcmp(name, "avx2")) return &variant_avx2;
    bool has_avx512 = has_all(saved, AVX512_STATE) && has_all(ecx, bit_AVX512VNNI) &&
                      has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    return has_avx512 && !strcmp(name, "avx512-vnni") ? &variant_avx512 : NULL;
}

#endif
