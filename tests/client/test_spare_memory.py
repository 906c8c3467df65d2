"""A dropped result's memory is used again, and a result that anything still reads is not."""

import weakref

import numpy as np
import pytest
import torch

import stillvox
from stillvox._spare_memory import SpareMemory

SIZE = 16 << 20


def block_of(array):
    """The array that owns the memory."""
    return array.base.obj


def test_a_dropped_block_is_lent_again_for_its_own_size_alone():
    memory = SpareMemory()
    block = block_of(memory.take(SIZE))
    assert block_of(memory.take(SIZE)) is block
    assert len(memory.take(SIZE + 1)) == SIZE + 1


def test_a_job_with_outputs_of_two_sizes_gets_both_blocks_again():
    memory, sizes = SpareMemory(), (4 * SIZE, SIZE)
    blocks = [block_of(memory.take(size)) for size in sizes]
    assert all(block_of(memory.take(len(block))) is block for block in blocks)


def test_it_keeps_two_blocks_and_none_once_it_is_cleared():
    memory = SpareMemory()
    arrays = [memory.take(SIZE) for _ in range(4)]
    blocks = [weakref.ref(block_of(array)) for array in arrays]
    del arrays[:3]
    assert sum(block() is not None for block in blocks[:3]) == 2
    memory.clear()
    arrays.clear()
    assert all(block() is None for block in blocks)


@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x.T[3:].view("i4")[1], memoryview, torch.from_numpy]
)
def test_a_later_job_leaves_any_view_of_a_result_alone(fake_server, hold):
    image = np.ones((256, 128, 128), np.float32, order="F")
    with stillvox.Client(fake_server(model={"shift": 1}).address) as client:
        held = hold(client.denoise(image, sigma=1))
        before = np.asarray(held).copy()
        for level in 5, 7:
            assert (client.denoise(level * image, sigma=1) == level + 1).all()
    assert np.array_equal(np.asarray(held), before)
