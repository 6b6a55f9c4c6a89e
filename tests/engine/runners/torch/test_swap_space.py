import random

from ktctl.engine.runners.torch.swap_space import SwapSpace
from tests.support.torch_runner import PLACE


def test_a_block_is_taken_again_only_when_its_last_view_is_gone():
    space = SwapSpace(100)
    first = space.take(60)
    address, view = first.data_ptr(), first.split(10)[3].view(2, 5)
    del first
    assert space.take(40).data_ptr() == address + 60
    assert not address <= space.take(41).data_ptr() < address + 100
    del view
    assert space.take(100).data_ptr() == address


def test_blocks_that_are_held_never_overlap():
    space, held, chance = SwapSpace(1000), {}, random.Random(0)
    space.pin(PLACE)
    for value in range(1, 250):
        held[chance.randrange(12)] = value, space.take(chance.randrange(150)).fill_(value)
        assert all((block == own).all() for own, block in held.values())
