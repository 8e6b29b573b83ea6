"""The paged cache's transfers to and from the GPU plugin, against a plain array."""

import os
import subprocess
import sys

import numpy as np
import pytest
from e2e.gpu import rig

BLOCKS, SHAPE = 100, [2, 8, 16]


def compare_with_an_array():
    import openvino as ov

    from ovswap.worker.text.paged.tensors import DeviceBlocks

    rng = np.random.default_rng(0)
    blocks = DeviceBlocks("GPU", ov.Type.f16, [BLOCKS, *SHAPE])
    blocks.tensor.copy_from(ov.Tensor(np.full([BLOCKS, *SHAPE], np.nan, np.float16)))
    expected = {}
    for _ in range(60):
        first = int(rng.integers(BLOCKS))
        for block in range(first, min(BLOCKS, first + int(rng.choice([1, 3, 40])))):
            if rng.random() < 0.3:
                expected[block] = rng.bytes(blocks.block_bytes)
                blocks.write(block, expected[block])
        used = rng.choice(BLOCKS, 2).tolist()
        blocks.flush(used)
        for block in used:
            expected.setdefault(block, bytes(blocks.block_bytes))
        blocks.tensor.copy_to(seen := ov.Tensor(ov.Type.f16, [BLOCKS, *SHAPE]))
        assert {block: seen.data[block].tobytes() for block in expected} == expected
        some = rng.permutation(list(expected))[:20].tolist()
        assert list(map(bytes, blocks.read(some))) == [expected[block] for block in some]


@pytest.mark.parametrize("discrete", ["0", "1"])
def test_blocks_are_zeroed_before_their_first_use_and_never_after_a_write(discrete):
    environment = os.environ | rig.environment() | {"GPU_RIG_DISCRETE": discrete}
    code = f"import {__name__} as test, os; test.compare_with_an_array(); os._exit(0)"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
