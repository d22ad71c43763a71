"""The dense form's plans, and the choice among them. Every plan gives the same bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from flagline.kernels.quantize.formats import TILE
from flagline.kernels.runtime.jit import MOST_SHARED_BYTES

SIDE = 64  # the rows of wgmma's first operand
MOST_STAGES = 12
_ROW_UNIT = 8  # dense_job.cuh says why
_WIDE_ROWS, _WIDE_COLUMNS = 128, 256  # the wide form's tile
_LARGE_STAGE = 24 * 1024  # bytes of b


class DenseForm(NamedTuple):
    """What is compiled into a kernel. It mirrors dense_job.cuh."""

    swapped: bool  # whether b is wgmma's first operand
    width: int  # rows of the second operand: of a if swapped, and otherwise of b
    stage_steps: int = 1
    overlaps: bool = True  # whether a group has two sets of partial sums

    @property
    def threads(self) -> int:
        return 128 + 3 * 32 if self.swapped else 3 * 128

    @property
    def group_rows(self) -> int:
        return self.width if self.swapped else SIDE

    @property
    def most_rows(self) -> int:
        return self.width if self.swapped else 2 * SIDE

    @property
    def most_columns(self) -> int:
        return SIDE if self.swapped else self.width

    @property
    def band(self) -> int:
        """Columns with one scale of b. The narrowest forms also serve all narrower tiles."""
        return 16 if self.most_columns == SIDE else math.gcd(self.width, TILE)

    @property
    def ring_bytes(self) -> int:
        """All that the staging, the scales and the barriers leave."""
        bands = _round_up(self.most_columns // self.band, 4)
        scales = 4 * self.stage_steps * (self.most_rows + bands)
        others = 2 * self.most_rows * SIDE + MOST_STAGES * (scales + 16)
        return (MOST_SHARED_BYTES - others) // 1024 * 1024


# Short products need long batches to hide their waits, and long ones have no registers for them.
FORMS = (
    DenseForm(True, 8, 4),
    DenseForm(True, 16, 4),
    DenseForm(True, 32, 2),
    DenseForm(False, 64, 2),
    *(DenseForm(False, width, 2, overlaps=False) for width in (80, 96)),
    *(DenseForm(False, width) for width in (112, 128)),
    *(DenseForm(False, width, overlaps=False) for width in (160, 192)),
)


class DensePlan(NamedTuple):
    """A form, and the settings that its kernel reads at run time."""

    form: DenseForm
    tile_rows: int
    tile_columns: int
    most_stages: int | None = None  # in place of the usual limit

    @property
    def groups(self) -> int:
        return -(-self.tile_rows // self.form.group_rows)

    @property
    def stages(self) -> int:
        """Rings of long stages were measured to gain nothing beyond 4 to 6."""
        form, rows = self.form, self.tile_rows + self.tile_columns
        read = max(self.groups * form.group_rows, self.tile_rows + form.most_columns)
        fit = (form.ring_bytes // TILE - (read - rows)) // (form.stage_steps * rows)
        if self.most_stages is not None:
            return min(fit, MOST_STAGES, self.most_stages)
        if form.stage_steps == 1:
            return min(fit, MOST_STAGES)
        return min(fit, 4 if form.stage_steps * self.tile_columns * TILE >= _LARGE_STAGE else 6)

    def check(self) -> None:
        rows, columns, form = self.tile_rows, self.tile_columns, self.form
        fits = 0 < rows <= form.most_rows and 0 < columns <= form.most_columns
        if rows % _ROW_UNIT or columns % form.band or not fits:
            raise ValueError(
                f"a tile must be a multiple of {_ROW_UNIT} x {form.band} up to "
                f"{form.most_rows} x {form.most_columns}, not {rows} x {columns}"
            )
        if self.stages < 2:
            raise ValueError(f"the ring must have 2 or more stages, not {self.stages} as in {self}")


class Grid(NamedTuple):
    """The blocks, each of which keeps its rows and takes `waves` tiles at most."""

    down: int
    across: int
    waves: int


class Costs(NamedTuple):
    """In nanoseconds, fitted to a sweep on an H200. They only rank the plans."""

    memory: float = 0.236  # for 1 KiB of b or of the output, with all SMs at work
    intake: float = 8.79  # for one SM to load 1 KiB
    step: float = 40.4  # the part of a step that is the same for every width
    swapped: float = 1.63  # added to that for each row of a swapped form's width
    tile: float = 203.0  # to drain the products and write back
    last_tile: float = 9.54  # for each KiB of a block's last output, which nothing overlaps
    wide_step: float = 712.0
    wide_tile: float = 875.0
    wide_start: float = 2050.0  # beyond the dense form's
    blend: float = 4.26  # the norm that joins two limits: near each other, both count
    # In place of `swapped`, for an upright form.
    one_group: float = 0.367
    two_groups: float = 1.54
    one_group_one_set: float = 0.63
    two_groups_one_set: float = 1.83
    upright_tile: float = 2.21  # added to `tile`, for each column of each group
    upright_step: float = 53.6  # in place of `step`
    upright_stage: float = 101.0  # shared by a stage's steps


COSTS = Costs()


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def grid(plan: DensePlan, rows: int, columns: int, sms: int) -> Grid:
    """The fewest waves, and the fewest blocks that need no more, so that all end together."""
    down, tiles = -(-rows // plan.tile_rows), -(-columns // plan.tile_columns)
    waves = -(-tiles // max(1, sms // down))
    return Grid(down, -(-tiles // waves), waves)


def candidates(rows: int) -> Iterator[DensePlan]:
    """The tiles of each form, with the rows shared evenly by as few as hold them.

    A height is left out if half of its rows would do.
    """
    for form in FORMS:
        narrowest = form.band if form.most_columns == SIDE else form.most_columns
        for most in range(form.group_rows, form.most_rows + 1, form.group_rows):
            down = -(-rows // most)
            tile_rows = _round_up(-(-rows // down), _ROW_UNIT)
            if 2 * tile_rows > most:
                for columns in range(narrowest, form.most_columns + 1, form.band):
                    yield DensePlan(form, tile_rows, columns)


def _blend(first: float, second: float) -> float:
    return float((first**COSTS.blend + second**COSTS.blend) ** (1 / COSTS.blend))


def _memory_time(rows: int, columns: int, steps: int) -> float:
    return COSTS.memory * columns * (steps * TILE + 2 * rows) / 1024


def estimate(plan: DensePlan, rows: int, columns: int, steps: int, sms: int) -> float:
    """Nanoseconds beyond a launch's own: the busiest SM's time, blended with the memory's."""
    form, (down, across, waves) = plan.form, grid(plan, rows, columns, sms)
    if form.swapped:
        fixed, rate, tile = COSTS.step, COSTS.swapped, COSTS.tile
    else:
        fixed = COSTS.upright_step + COSTS.upright_stage / form.stage_steps
        two_sets = COSTS.one_group, COSTS.two_groups
        one_set = COSTS.one_group_one_set, COSTS.two_groups_one_set
        rate = (two_sets if form.overlaps else one_set)[plan.groups - 1]
        tile = COSTS.tile + COSTS.upright_tile * plan.groups * form.width
    loaded = min(rows, plan.tile_rows) + plan.tile_columns
    step = _blend(fixed + rate * form.width, COSTS.intake * loaded * TILE / 1024)
    busiest = -(-down * across // sms) * waves * (_round_up(steps, form.stage_steps) * step + tile)
    last = COSTS.last_tile * 2 * min(rows, plan.tile_rows) * plan.tile_columns / 1024
    memory = _memory_time(rows, columns, steps)
    return _blend(busiest, memory) + last


def estimate_wide(rows: int, columns: int, steps: int, sms: int) -> float:
    tiles = -(-rows // _WIDE_ROWS) * -(-columns // _WIDE_COLUMNS)
    busiest = -(-tiles // sms) * (steps * COSTS.wide_step + COSTS.wide_tile)
    memory = _memory_time(rows, columns, steps)
    return COSTS.wide_start + _blend(busiest, memory)


@functools.lru_cache(maxsize=4096)
def choose(rows: int, columns: int, steps: int, sms: int) -> DensePlan:
    return min(candidates(rows), key=lambda plan: estimate(plan, rows, columns, steps, sms))


def beats_wide(plan: DensePlan, rows: int, columns: int, steps: int, sms: int) -> bool:
    if 2 * rows <= _WIDE_ROWS:  # a wide tile would be half empty
        return True
    return estimate(plan, rows, columns, steps, sms) < estimate_wide(rows, columns, steps, sms)
