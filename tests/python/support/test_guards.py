"""The guard zones and the poison do what the other tests count on."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

from support import poison, samples
from support.guards import Guards, Placement


def test_a_placement_keeps_the_values_and_has_poison_between_them(device):
    x = torch.arange(6, dtype=torch.uint8).view(2, 3)
    view = Guards(device, [Placement(offset=5, step=2, padding=1, rotation=1)]).place(x)
    assert view.stride() == (2, 5) and view.data_ptr() % 16 == 5
    assert torch.equal(view.cpu(), x)
    assert view.as_strided((2,), (1,)).tolist() == [0, samples.POISON]


def test_a_stray_write_is_noticed(device):
    guards = Guards(device, [Placement(padding=1)])
    view = guards.place(torch.ones(2, 3))
    guards.assert_untouched()
    view.as_strided((4,), (1,)).fill_(1)
    with pytest.raises(AssertionError, match="guard zone was written"):
        guards.assert_untouched()


@pytest.mark.skipif(sys.platform != "linux", reason="asks the kernel to read the bytes")
@pytest.mark.parametrize(("at_end", "beyond"), [(False, -1), (True, 10)])
def test_the_byte_beside_a_cpu_tensor_cannot_be_read(at_end, beyond):
    view = Guards("cpu", [Placement(at_end=at_end)]).place(torch.ones(10, dtype=torch.uint8))
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        assert pipe.write((ctypes.c_char * 10).from_address(view.data_ptr())) == 10
        with pytest.raises(OSError, match="Bad address"):
            pipe.write((ctypes.c_char * 1).from_address(view.data_ptr() + beyond))


def allocated_as_by_the_binding(count, device):
    """float32, from the function of torch's C interface that gives all outputs and workspace."""
    shim = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))
    sizes, strides, handle = ctypes.c_int64(count), ctypes.c_int64(1), ctypes.c_void_p()
    kind = getattr(shim, f"aoti_torch_device_type_{device}")()
    index = torch.cuda.current_device() if device == "cuda" else 0
    layout = (ctypes.c_int64(1), ctypes.byref(sizes), ctypes.byref(strides))
    dtype = shim.aoti_torch_dtype_float32()
    assert shim.aoti_torch_empty_strided(*layout, dtype, kind, index, ctypes.byref(handle)) == 0
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(handle, None, None)
    return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(capsule)


@pytest.mark.parametrize("count", [1, 1000, 2**23])
def test_the_librarys_memory_is_poisoned(device, count):
    torch.zeros(count, device=device)
    with poison.new_memory(device):
        memory = allocated_as_by_the_binding(count, device)
    assert memory.device.type == device and memory.isnan().all()
