"""The structs that the bindings leave out, under their C names. A test checks every offset."""

from ctypes import CFUNCTYPE, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p


class ggml_backend_dev_props(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("caps", c_bool * 5),
    )


class ggml_init_params(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ggml_threadpool_params(Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_int),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class ggml_type_traits(Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("from_float_ref", c_void_p),
    )


class llama_model_tensor_buft_override(Structure):
    _fields_ = (("pattern", c_char_p), ("buft", c_void_p))
