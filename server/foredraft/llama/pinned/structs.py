"""The structs that the bindings leave out, under their C names. A test checks every offset."""

from ctypes import (
    CFUNCTYPE,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)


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


class ggml_backend_device_i(Structure):
    _fields_ = tuple(
        (name, c_void_p)
        for name in (
            "get_name", "get_description", "get_memory", "get_type", "get_props", "init_backend",
            "get_buffer_type", "get_host_buffer_type", "buffer_from_host_ptr", "supports_op",
            "supports_buft", "offload_op", "event_new", "event_free", "event_synchronize",
        )
    )  # fmt: skip


class ggml_backend_device(Structure):
    _fields_ = (("iface", ggml_backend_device_i), ("reg", c_void_p), ("context", c_void_p))


class ggml_init_params(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ggml_tensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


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
