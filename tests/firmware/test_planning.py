"""RAM planning: the order of the layers, outputs over inputs, and bands."""

import itertools

import pytest

from offramp.ir import Window
from offramp.targets.cpu.cortex_m.program import generate_firmware
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.cpu.tuned import KernelOptions
from support.firmware import CORES, Bytes

ONE_BY_ONE = Window((1, 1))


def plan(module, core="cortex-m4", bands=False):
    return generate_firmware(module, MICROCONTROLLERS[core], KernelOptions(tap_all=not bands))


@pytest.mark.parametrize("core", CORES)
def test_a_chain_needs_little_more_than_one_tensor(core):
    draw = Bytes(0)
    x = draw.live((1, 64, 16, 16), draw.codes())
    y = draw.table(draw.layer(draw.layer(draw.layer(x, 16), 16, groups=16), 16, ONE_BY_ONE))
    assert plan(draw.module([y]), core).arena.size < 1.2 * x.type.nbytes


def test_each_wide_branch_is_narrowed_before_the_next_starts():
    draw = Bytes(0)
    x = draw.live((1, 16, 16, 4), draw.codes())
    wide = [draw.layer(x, 64, ONE_BY_ONE) for _ in range(3)]
    module = draw.module([draw.layer(each, 4, ONE_BY_ONE) for each in wide])
    assert plan(module).arena.size < 1.4 * wide[0].type.nbytes


def test_bands_are_left_out_where_they_save_nothing():
    draw = Bytes(0)
    module = draw.module([draw.layer(draw.layer(draw.live((1, 32, 32, 8), draw.codes()), 8), 8)])
    assert len(plan(module, bands=True).program.entries[0].routines) == 2


@pytest.mark.parametrize("seed", range(8))
def test_buffers_overlap_only_where_an_output_follows_its_input(seed):
    draw = Bytes(seed)
    firmware = plan(draw.module([draw.network(), draw.network()]), CORES[seed % 2], bands=seed % 4 > 1)
    arena, routines = firmware.arena, firmware.program.entries[0].routines
    for (one, first), (other, second) in itertools.combinations(arena.buffers.items(), 2):
        meet = max(first.first, second.first) <= min(first.last, second.last)
        ends = arena.offsets[one] + first.size, arena.offsets[other] + second.size
        assert max(ends) <= arena.size
        if meet and max(arena.offsets[one], arena.offsets[other]) < min(ends):
            assert one in routines[first.last].inputs and routines[first.last].outputs == (other,)
