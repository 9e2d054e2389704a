// The part of ggml's binary interface that the kernels use.
//
// The bindings ship no header for the back-end tables, and are absent from an isolated build.
// scripts/pin.py writes the constants that the kernels name, and puts each member at its offset.
// To use another member or function, declare it here and run that script.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GGML_BACKEND_API_VERSION = 3,
    GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1,
    GGML_BACKEND_DEVICE_TYPE_CPU = 0,
    GGML_DEFAULT_N_THREADS = 4,
    GGML_GLU_OP_SWIGLU = 2,
    GGML_HINT_SRC0_IS_HADAMARD = 1,
    GGML_MAX_SRC = 10,
    GGML_N_TASKS_MAX = -1,
    GGML_OP_ADD = 2,
    GGML_OP_ADD_ID = 3,
    GGML_OP_ARANGE = 64,
    GGML_OP_ARGSORT = 66,
    GGML_OP_CLAMP = 47,
    GGML_OP_CONCAT = 21,
    GGML_OP_CONT = 34,
    GGML_OP_COUNT = 101,
    GGML_OP_CPY = 33,
    GGML_OP_CUSTOM = 93,
    GGML_OP_DIV = 7,
    GGML_OP_FILL = 70,
    GGML_OP_FLASH_ATTN_EXT = 71,
    GGML_OP_GATED_DELTA_NET = 83,
    GGML_OP_GET_ROWS = 39,
    GGML_OP_GLU = 98,
    GGML_OP_L2_NORM = 27,
    GGML_OP_MUL = 6,
    GGML_OP_MUL_MAT = 28,
    GGML_OP_MUL_MAT_ID = 29,
    GGML_OP_NONE = 0,
    GGML_OP_NORM = 23,
    GGML_OP_PERMUTE = 37,
    GGML_OP_REPEAT = 19,
    GGML_OP_RESHAPE = 35,
    GGML_OP_RMS_NORM = 24,
    GGML_OP_ROPE = 45,
    GGML_OP_SCALE = 31,
    GGML_OP_SET_ROWS = 41,
    GGML_OP_SOFT_MAX = 43,
    GGML_OP_SQR = 8,
    GGML_OP_SQRT = 9,
    GGML_OP_SSM_CONV = 73,
    GGML_OP_SUB = 5,
    GGML_OP_SUM_ROWS = 14,
    GGML_OP_TOP_K = 67,
    GGML_OP_TRANSPOSE = 38,
    GGML_OP_UNARY = 89,
    GGML_OP_VIEW = 36,
    GGML_ROPE_TYPE_NEOX = 2,
    GGML_ROPE_TYPE_NORMAL = 0,
    GGML_SORT_ORDER_DESC = 1,
    GGML_STATUS_ALLOC_FAILED = -2,
    GGML_STATUS_SUCCESS = 0,
    GGML_TENSOR_FLAG_COMPUTE = 16,
    GGML_TENSOR_FLAG_OUTPUT = 2,
    GGML_TYPE_BF16 = 30,
    GGML_TYPE_COUNT = 44,
    GGML_TYPE_F16 = 1,
    GGML_TYPE_F32 = 0,
    GGML_TYPE_I32 = 26,
    GGML_TYPE_I64 = 27,
    GGML_TYPE_IQ2_S = 22,
    GGML_TYPE_IQ2_XS = 17,
    GGML_TYPE_IQ2_XXS = 16,
    GGML_TYPE_IQ3_S = 21,
    GGML_TYPE_IQ3_XXS = 18,
    GGML_TYPE_IQ4_NL = 20,
    GGML_TYPE_IQ4_XS = 23,
    GGML_TYPE_MXFP4 = 39,
    GGML_TYPE_Q2_K = 10,
    GGML_TYPE_Q3_K = 11,
    GGML_TYPE_Q4_0 = 2,
    GGML_TYPE_Q4_1 = 3,
    GGML_TYPE_Q4_K = 12,
    GGML_TYPE_Q5_0 = 6,
    GGML_TYPE_Q5_1 = 7,
    GGML_TYPE_Q5_K = 13,
    GGML_TYPE_Q6_K = 14,
    GGML_TYPE_Q8_0 = 8,
    GGML_UNARY_OP_SIGMOID = 7,
    GGML_UNARY_OP_SILU = 10,
};

struct ggml_backend;
struct ggml_backend_buffer;
struct ggml_backend_buffer_type;
struct ggml_backend_device;
struct ggml_backend_reg;
struct ggml_context;
struct llama_sampler;

struct ggml_tensor {
    int type;
    struct ggml_backend_buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct ggml_tensor *src[GGML_MAX_SRC];
    struct ggml_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    char unused_320[16];
};

struct ggml_hash_set {
    size_t size;
    uint32_t *used;
    struct ggml_tensor **keys;
};

struct ggml_cgraph {
    int size;
    int n_nodes;
    int n_leafs;
    struct ggml_tensor **nodes;
    char unused_24[24];
    int32_t *use_counts;
    struct ggml_hash_set visited_hash_set;
    char unused_80[16];
};

struct ggml_custom_op_params {
    void (*fun)(struct ggml_tensor *, int thread, int threads, void *userdata);
    int n_tasks;
    void *userdata;
};

struct ggml_type_traits {
    const char *type_name;
    int64_t blck_size;
    int64_t blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void *, float *, int64_t);
    char unused_48[8];
};

struct ggml_type_traits_cpu {
    void (*from_float)(const float *, void *, int64_t);
    void (*vec_dot)(int, float *, size_t, const void *, size_t, const void *, size_t, int);
    int vec_dot_type;
    int64_t nrows;
};

struct ggml_backend_buffer_type_i {
    const char *(*get_name)(struct ggml_backend_buffer_type *);
    struct ggml_backend_buffer *(*alloc_buffer)(struct ggml_backend_buffer_type *, size_t);
    char unused_16[8];
    size_t (*get_alignment)(struct ggml_backend_buffer_type *);
    char unused_32[8];
    size_t (*get_alloc_size)(struct ggml_backend_buffer_type *, const struct ggml_tensor *);
    char unused_48[8];
    bool (*is_host)(struct ggml_backend_buffer_type *);
};

struct ggml_backend_buffer_type {
    struct ggml_backend_buffer_type_i iface;
    struct ggml_backend_device *device;
    void *context;
};

struct ggml_backend_buffer_i {
    void (*free_buffer)(struct ggml_backend_buffer *);
    void *get_base;
    int (*init_tensor)(struct ggml_backend_buffer *, struct ggml_tensor *);
    void (*memset_tensor)(struct ggml_backend_buffer *, struct ggml_tensor *, uint8_t, size_t,
                          size_t);
    void (*set_tensor)(struct ggml_backend_buffer *, struct ggml_tensor *, const void *, size_t,
                       size_t);
    void (*get_tensor)(struct ggml_backend_buffer *, const struct ggml_tensor *, void *, size_t,
                       size_t);
    char unused_48[24];
    void *clear;
    char unused_80[32];
};

struct ggml_backend_buffer {
    struct ggml_backend_buffer_i iface;
    struct ggml_backend_buffer_type *buft;
    void *context;
    size_t size;
    int usage;
};

struct ggml_backend_i {
    char unused_0[8];
    void (*free)(struct ggml_backend *);
    char unused_16[48];
    void *graph_plan_create;
    char unused_72[24];
    int (*graph_compute)(struct ggml_backend *, struct ggml_cgraph *);
    char unused_104[24];
};

struct ggml_backend {
    void *guid;
    struct ggml_backend_i iface;
    struct ggml_backend_device *device;
    void *context;
};

struct ggml_backend_device_i {
    char unused_0[24];
    int (*get_type)(struct ggml_backend_device *);
    char unused_32[8];
    struct ggml_backend *(*init_backend)(struct ggml_backend_device *, const char *);
    struct ggml_backend_buffer_type *(*get_buffer_type)(struct ggml_backend_device *);
    char unused_56[16];
    bool (*supports_op)(struct ggml_backend_device *, const struct ggml_tensor *);
    bool (*supports_buft)(struct ggml_backend_device *, struct ggml_backend_buffer_type *);
    char unused_88[32];
};

struct ggml_backend_device {
    struct ggml_backend_device_i iface;
    struct ggml_backend_reg *reg;
    void *context;
};

struct ggml_backend_reg_i {
    char unused_0[16];
    struct ggml_backend_device *(*get_device)(struct ggml_backend_reg *, size_t);
    void *(*get_proc_address)(struct ggml_backend_reg *, const char *);
};

struct ggml_backend_reg {
    int api_version;
    struct ggml_backend_reg_i iface;
    void *context;
};

struct llama_sampler_data {
    char unused_0[32];
};

struct llama_sampler_i {
    char unused_0[48];
    bool (*backend_init)(struct llama_sampler *, struct ggml_backend_buffer_type *, uint32_t);
    char unused_56[8];
    void (*backend_apply)(struct llama_sampler *, struct ggml_context *, struct ggml_cgraph *,
                          struct llama_sampler_data *);
    char unused_72[24];
};

// Resolved at load time, against the libraries that the bindings have already loaded.
#pragma GCC visibility push(default)
_Noreturn void ggml_abort(const char *file, int line, const char *format, ...);
const char *ggml_op_name(int op);
size_t ggml_nbytes(const struct ggml_tensor *);
size_t ggml_row_size(int type, int64_t elements);
const struct ggml_type_traits *ggml_get_type_traits(int type);
const struct ggml_type_traits_cpu *ggml_get_type_traits_cpu(int type);
struct ggml_backend_reg *ggml_backend_cpu_reg(void);
struct ggml_backend_buffer *ggml_backend_cpu_buffer_from_ptr(void *, size_t);
struct ggml_backend *ggml_backend_cpu_init(void);
void ggml_backend_cpu_set_n_threads(struct ggml_backend *, int);
size_t ggml_backend_dev_count(void);
struct ggml_backend_device *ggml_backend_dev_get(size_t);
void ggml_backend_register(struct ggml_backend_reg *);
void ggml_backend_unload(struct ggml_backend_reg *);
#pragma GCC visibility pop
