// Which variants this CPU can run.
#include "variant.h"

const struct variant *variant;
uint32_t iq3_codebook[256];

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

const struct variant *runnable_variant(const char *name) {
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
    if (!strcmp(name, "avx2")) return &variant_avx2;
    bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
    return has_avx512 && !strcmp(name, "avx512-vnni") ? &variant_avx512 : NULL;
}

#endif
