import json


def test_devices_lists_the_cpu_and_marks_a_default(run):
    status, table, _ = run("devices")
    listed = json.loads(run("devices", "--json")[1])
    assert status == 0
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [
        [device["name"], device["kind"]] for device in listed
    ]
    cpu = next(device for device in listed if device["kind"] == "cpu")
    assert 0 < cpu["free_bytes"] <= cpu["total_bytes"]
    assert any(device["default"] for device in listed)
