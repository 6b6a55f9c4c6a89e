from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from ktctl.findings import KtctlError
from ktctl.model.safetensors import read_header
from ktctl.weights.writer import TensorWriter


def test_threads_fill_a_file_that_the_library_reads(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "out"
    arrays = {
        "odd": random.integers(0, 255, (3, 7), np.uint8),
        "bias": random.random((5, 1), np.float32),
        "panels": random.integers(0, 255, (16, 64), np.uint8),
        "transposed": random.random((16, 4), np.float32).T,
    }
    pieces = [
        (name, row, index * row.nbytes) for name, array in arrays.items() for index, row in enumerate(array)
    ]
    declared = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    with TensorWriter(path, declared, {"method": "int4"}) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda piece: writer.write(*piece), reversed(pieces)))
    loaded, header = load_file(path), read_header(path)
    for name, array in arrays.items():
        assert_array_equal(loaded[name], array)
        assert header.tensors[name].offset % (array.itemsize if array.nbytes % 64 else 64) == 0
    assert header.metadata == {"method": "int4"}


def test_a_file_with_a_hole_cannot_be_read(tmp_path):
    with (
        pytest.raises(ValueError, match="exactly once"),
        TensorWriter(tmp_path / "out", {"a": (np.uint8, [8])}) as writer,
    ):
        writer.write("a", np.ones(4, np.uint8), 4)
    with pytest.raises(KtctlError):
        read_header(tmp_path / "out")


def test_a_write_cannot_spill_into_the_next_tensor(tmp_path):
    with (
        pytest.raises(ValueError, match="do not fit"),
        TensorWriter(tmp_path / "out", {"a": (np.uint8, [8])}) as writer,
    ):
        writer.write("a", np.ones(8, np.uint8), 1)
