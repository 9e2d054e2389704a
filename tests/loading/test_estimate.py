import pytest

from foredraft.llama.devices import Device
from foredraft.loading.fit.estimate import estimate

GIB = 1 << 30
CPU = Device("CPU", "", "cpu", 32 * GIB, 64 * GIB)
GPU = Device("CUDA0", "", "gpu", 8 * GIB, 8 * GIB)
INTEGRATED = Device("Vulkan0", "", "igpu", 16 * GIB, 16 * GIB, shared_bytes=16 * GIB)


@pytest.mark.parametrize(
    ("gibibytes", "devices", "limit", "fit"),
    [
        (4, [CPU], None, "cpu"),
        (33, [CPU], None, "no"),
        (4, [GPU, CPU], None, "gpu"),
        (35, [GPU, CPU], None, "split"),
        (41, [GPU, CPU], None, "no"),
        (20, [INTEGRATED, CPU], None, "split"),
        (35, [INTEGRATED, CPU], None, "no"),
        (4, [GPU, CPU], 3 * GIB, "no"),
    ],
)
def test_weights_go_where_there_is_room(gibibytes, devices, limit, fit):
    found, spare = estimate(gibibytes * GIB, devices, limit)
    assert (found, spare > 0) == (fit, fit != "no")
