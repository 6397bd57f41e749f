"""The student's GPU kernel, in which each program takes many steps of one path.

`kernel_gradients` has the formulas. A row's gradient is its gain over pi times a sum over all rows
of the student and the teacher. Here that sum is called the pull, and the rows in it the sources.

A stage of a step has two passes. The first writes down a few numbers, the fields, of each source.
The second sums the sources' pull on a tile of the student's rows at a time, and moves those rows.
So a thread's registers hold one tile at any width, and widths are no part of what is compiled.
Tiles are padded with rows of zeros.
"""

import triton
import triton.language as tl

# Triton would otherwise compile the kernel anew for values of these that are 1 or multiples of 16.
_SIZES = [
    "replicas",
    "steps",
    "stored_steps",
    "lookahead",
    "stages",
    "width",
    "dim",
    "teachers",
    "eta_stride",
]


@triton.jit(do_not_specialize=_SIZES)
def advance_kernel(
    weights: tl.tensor,  # (path, unit, dim)
    ahead: tl.tensor,  # (path, unit, dim): room for Heun's trial point
    sources: tl.tensor,  # (path, field, unit and then teacher): room for the first pass
    teacher: tl.tensor,  # (teacher, dim)
    readout: tl.tensor,  # (unit)
    eta: tl.tensor,  # (path, stored step, padded unit)
    step_sizes: tl.tensor,  # (cell, step)
    shrinkages: tl.tensor,  # (cell, step): the gradient of v R over the weights
    series: tl.tensor,  # t / sin t as a polynomial in 2 cos t - 1
    replicas: int,
    steps: int,
    stored_steps: int,
    lookahead: int,
    stages: int,  # 1 for Euler's method and 2 for Heun's
    width: int,
    dim: int,
    teachers: int,
    eta_stride: int,
    row_tile: tl.constexpr,
    source_tile: tl.constexpr,
    dim_tile: tl.constexpr,
    degree: tl.constexpr,
) -> None:
    """Take `steps` steps of Euler's or Heun's method, and update `weights` in place.

    Heun's first stage stores the trial point in `ahead`, and each of its stages moves the weights
    by half a step. The second reads the noise `lookahead` steps later.
    """
    path, count = tl.program_id(0).to(tl.int64), width + teachers
    weights += path * width * dim
    ahead += path * width * dim
    sources += path * (dim + 4) * count
    eta += path * stored_steps * eta_stride
    step_sizes += path // replicas * steps
    shrinkages += path // replicas * steps
    pi = tl.full((), 3.141592653589793, weights.dtype.element_ty)
    axes = tl.arange(0, dim_tile)[None, :]

    stage_count = 0
    while stage_count < steps * stages:
        step, stage = stage_count // stages, stage_count % stages
        masks, step_size = eta + (step + stage * lookahead) * eta_stride, tl.load(step_sizes + step)
        shrinkage = tl.load(shrinkages + step)
        point = weights
        if stage == 1:
            point = ahead

        # First pass: write down each source. `linear` is the planar pull's part that all share.
        first, linear = 0, tl.zeros((dim_tile,), pi.dtype)
        while first < count:
            units = first + tl.arange(0, row_tile)
            is_student, is_teacher = units < width, (units >= width) & (units < count)
            index = units[:, None] * dim + axes
            rows = tl.load(point + index, is_student[:, None] & (axes < dim), 0)
            rows += tl.load(teacher + index - width * dim, is_teacher[:, None] & (axes < dim), 0)
            gains = _gains(readout, masks, units, width) - is_teacher.to(rows.dtype) / teachers
            if dim_tile == 2:
                _write_planar(sources, units, count, rows, gains, series, degree)
                linear += pi / 2 * tl.sum(gains[:, None] * rows, 0)
            else:
                _write_pairwise(sources, units, count, dim, rows, gains)
            first += row_tile
        # Threads read what other threads wrote.
        tl.debug_barrier()

        # Second pass: move each tile of the student's rows.
        first = 0
        while first < width:
            units = first + tl.arange(0, row_tile)
            if dim_tile == 2:
                pull = linear[None, :] + _planar_pull(sources, units, count, pi, source_tile)
            else:
                pull = _pairwise_pull(
                    sources, units, count, dim, pi, series, degree, source_tile, dim_tile
                )
            index, inside = units[:, None] * dim + axes, (units < width)[:, None] & (axes < dim)
            gradient = (_gains(readout, masks, units, width) / pi)[:, None] * pull
            move = step_size * (gradient + shrinkage * tl.load(point + index, inside, 0))
            rows = tl.load(weights + index, inside, 0)
            # Several threads may hold one value, and all must read it before one writes it.
            tl.debug_barrier()
            if stage + 1 < stages:
                tl.store(ahead + index, rows - move, inside)
            tl.store(weights + index, rows - move / stages, inside)
            first += row_tile
        tl.debug_barrier()
        stage_count += 1


@triton.jit
def _gains(readout: tl.tensor, masks: tl.tensor, units: tl.tensor, width: int) -> tl.tensor:
    """Return readout * (1 + eta) for a tile of units, and 0 beyond the student's."""
    live = units < width
    return tl.load(readout + units, live, 0) * (1 + tl.load(masks + units, live, 0))


@triton.jit
def _field(sources: tl.tensor, field: tl.tensor, units: tl.tensor, count: int) -> tl.tensor:
    """Load one field of a tile of sources, and 0 beyond the last."""
    return tl.load(sources + field * count + units, units < count, 0)


@triton.jit
def _write_planar(
    sources: tl.tensor,
    units: tl.tensor,
    count: int,
    rows: tl.tensor,
    gains: tl.tensor,
    series: tl.tensor,
    degree: tl.constexpr,
) -> None:
    """Fold each row into the right half-plane, and write six fields of it.

    They are its angle t, both coordinates of p = side * gain * row, its side, and both coordinates
    of its folded direction.
    """
    x, y = tl.split(rows)
    norm = tl.sqrt(x * x + y * y)
    side = tl.where(norm > 0, tl.where(x < 0, -1, 1), 0).to(rows.dtype)
    inverse = side / tl.where(norm > 0, norm, 1)
    angle = y * inverse * _angle_over_sine(x * inverse, series, degree)
    fields = angle, side * gains * x, side * gains * y, side, x * inverse, y * inverse
    for field in tl.static_range(6):
        tl.store(sources + field * count + units, fields[field], units < count)


@triton.jit
def _planar_pull(
    sources: tl.tensor, units: tl.tensor, count: int, pi: tl.tensor, source_tile: tl.constexpr
) -> tl.tensor:
    """Return the pull (tile, 2) on `units`, without the part that all rows share.

    The balances and moments are summed pair by pair, with no sort. A pair costs a comparison and
    five multiply-adds.
    """
    angle = _field(sources, 0, units, count)
    zero = tl.zeros_like(angle)
    balance_x, balance_y, moment_x, moment_y = zero, zero, zero, zero
    first = 0
    while first < count:
        others = (first + tl.arange(0, source_tile))[:, None]
        other_angle = _field(sources, 0, others, count)
        weighted_x = _field(sources, 1, others, count)
        weighted_y = _field(sources, 2, others, count)
        signs = tl.where(other_angle < angle[None, :], 1, -1).to(angle.dtype)
        levers = pi / 2 + signs * other_angle
        balance_x += tl.sum(signs * weighted_x, 0)
        balance_y += tl.sum(signs * weighted_y, 0)
        moment_x += tl.sum(levers * weighted_x, 0)
        moment_y += tl.sum(levers * weighted_y, 0)
        first += source_tile
    side = _field(sources, 3, units, count)
    x, y = _field(sources, 4, units, count), _field(sources, 5, units, count)
    radial = balance_x * y - balance_y * x
    return tl.join(
        side * (moment_x - angle * balance_x + radial * x),
        side * (moment_y - angle * balance_y + radial * y),
    )


@triton.jit
def _write_pairwise(
    sources: tl.tensor, units: tl.tensor, count: int, dim: int, rows: tl.tensor, gains: tl.tensor
) -> None:
    """Write the fields for any dimension: the coordinates of the direction, and gain * norm."""
    norms, axes = tl.sqrt(tl.sum(rows * rows, 1)), tl.arange(0, rows.shape[1])[None, :]
    directions = rows / tl.where(norms > 0, norms, 1)[:, None]
    inside = (units < count)[:, None] & (axes < dim)
    tl.store(sources + axes * count + units[:, None], directions, inside)
    tl.store(sources + dim * count + units, gains * norms, units < count)


@triton.jit
def _directions(
    sources: tl.tensor, units: tl.tensor, axes: tl.tensor, count: int, dim: int
) -> tl.tensor:
    """Load those coordinates for a grid of units and axes, and 0 beyond the last of either."""
    return tl.load(sources + axes * count + units, (units < count) & (axes < dim), 0)


@triton.jit
def _pairwise_pull(
    sources: tl.tensor,
    units: tl.tensor,
    count: int,
    dim: int,
    pi: tl.tensor,
    series: tl.tensor,
    degree: tl.constexpr,
    source_tile: tl.constexpr,
    dim_tile: tl.constexpr,
) -> tl.tensor:
    """Return the pull (tile, padded dim) on `units`, from two matrix products around the angles."""
    dtype: tl.constexpr = sources.dtype.element_ty
    axes = tl.arange(0, dim_tile)[None, :]
    pull = tl.zeros((units.shape[0], dim_tile), dtype)
    radial = tl.zeros((units.shape[0], source_tile), dtype)
    first = 0
    while first < count:
        others = first + tl.arange(0, source_tile)
        cosine = tl.zeros((units.shape[0], source_tile), dtype)
        axis = 0
        while axis < dim:
            sixteen_axes = axis + tl.arange(0, 16)
            left = _directions(sources, units[:, None], sixteen_axes[None, :], count, dim)
            right = _directions(sources, others[None, :], sixteen_axes[:, None], count, dim)
            cosine = tl.dot(left, right, cosine, input_precision="ieee", out_dtype=dtype)
            axis += 16
        sine = tl.sqrt(tl.abs(1 - cosine * cosine))
        acute = sine * _angle_over_sine(tl.abs(cosine), series, degree)
        mass = _field(sources, dim, others, count)[None, :]
        radial += sine * mass
        weighted = tl.where(cosine < 0, acute, pi - acute) * mass
        towards = _directions(sources, others[:, None], axes, count, dim)
        pull = tl.dot(weighted, towards, pull, input_precision="ieee", out_dtype=dtype)
        first += source_tile
    directions = _directions(sources, units[:, None], axes, count, dim)
    return pull + tl.sum(radial, 1)[:, None] * directions


@triton.jit
def _angle_over_sine(cosine: tl.tensor, series: tl.tensor, degree: tl.constexpr) -> tl.tensor:
    """Return t / sin t from cos t in [0, 1], by Horner's scheme."""
    value = tl.zeros_like(cosine)
    for power in tl.static_range(degree + 1):
        value = value * (2 * cosine - 1) + tl.load(series + degree - power)
    return value
