"""Many steps of one student-teacher path per program, with its weights held in registers.

`theory.relu_kernel` has the formulas. Rows are padded with zeros, whose gain is zero.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["replicas", "steps", "stored_steps", "lookahead"])
def advance_kernel(
    weights: tl.tensor,  # (path, unit, dim)
    teacher: tl.tensor,  # (teacher, dim)
    readout: tl.tensor,  # (unit)
    eta: tl.tensor,  # (path, stored step, padded unit)
    step_sizes: tl.tensor,  # (cell, step)
    shrinkages: tl.tensor,  # (cell): the gradient of v R over the weights
    series: tl.tensor,  # t / sin t as a polynomial in 2 cos t - 1
    replicas: int,
    steps: int,
    stored_steps: int,
    lookahead: int,
    width: tl.constexpr,
    dim: tl.constexpr,
    teachers: tl.constexpr,
    eta_stride: tl.constexpr,
    unit_block: tl.constexpr,
    dim_block: tl.constexpr,
    teacher_block: tl.constexpr,
    degree: tl.constexpr,
    heun: tl.constexpr,
) -> None:
    path = tl.program_id(0).to(tl.int64)
    units, axes, others = (
        tl.arange(0, unit_block),
        tl.arange(0, dim_block),
        tl.arange(0, teacher_block),
    )
    live = units < width
    place = weights + (path * width + units[:, None]) * dim + axes[None, :]
    inside = live[:, None] & (axes < dim)[None, :]
    rows = tl.load(place, inside, 0)
    target = tl.load(
        teacher + others[:, None] * dim + axes[None, :],
        (others < teachers)[:, None] & (axes < dim)[None, :],
        0,
    )
    target_gains = -(others < teachers).to(rows.dtype) / teachers
    scale = tl.load(readout + units, live, 0)
    shrinkage = tl.load(shrinkages + path // replicas)

    step = tl.zeros((), tl.int64)
    while step < steps:
        masks = eta + (path * stored_steps + step) * eta_stride + units
        step_size = tl.load(step_sizes + path // replicas * steps + step)
        gains = scale * (1 + tl.load(masks, live, 0))
        gradient = _gradient(rows, gains, target, target_gains, series, degree) + shrinkage * rows
        if heun:
            ahead = rows - step_size * gradient
            gains = scale * (1 + tl.load(masks + lookahead * eta_stride, live, 0))
            gradient = (
                gradient
                + _gradient(ahead, gains, target, target_gains, series, degree)
                + shrinkage * ahead
            ) / 2
        rows -= step_size * gradient
        step += 1
    tl.store(place, rows, inside)


@triton.jit
def _gradient(
    rows: tl.tensor,
    gains: tl.tensor,
    target: tl.tensor,
    target_gains: tl.tensor,
    series: tl.tensor,
    degree: tl.constexpr,
) -> tl.tensor:
    pi = tl.full((), 3.141592653589793, rows.dtype)
    if rows.shape[1] == 2:
        pull = _planar_pull(rows, rows, gains, pi, series, degree)
        pull += _planar_pull(rows, target, target_gains, pi, series, degree)
    else:
        pull = _pairwise_pull(rows, rows, gains, pi, series, degree)
        pull += _pairwise_pull(rows, target, target_gains, pi, series, degree)
    return (gains / pi)[:, None] * pull


@triton.jit
def _planar_pull(
    rows: tl.tensor,
    sources: tl.tensor,
    gains: tl.tensor,
    pi: tl.tensor,
    series: tl.tensor,
    degree: tl.constexpr,
) -> tl.tensor:
    """A pair costs one comparison and four additions."""
    side, x, y, angle = _folded(rows, series, degree)
    source_side, _, _, source_angle = _folded(sources, series, degree)
    source_x, source_y = tl.split(gains[:, None] * sources)
    weighted_x, weighted_y = source_side * source_x, source_side * source_y
    signs = tl.where(source_angle[:, None] < angle[None, :], 1, -1).to(rows.dtype)
    balance_x, balance_y = (
        tl.sum(signs * weighted_x[:, None], 0),
        tl.sum(signs * weighted_y[:, None], 0),
    )
    moment_x = tl.sum(signs * (source_angle * weighted_x)[:, None], 0)
    moment_y = tl.sum(signs * (source_angle * weighted_y)[:, None], 0)
    radial = balance_x * y - balance_y * x
    along_x = pi / 2 * tl.sum(weighted_x) - angle * balance_x + moment_x + radial * x
    along_y = pi / 2 * tl.sum(weighted_y) - angle * balance_y + moment_y + radial * y
    return tl.join(
        pi / 2 * tl.sum(source_x) + side * along_x, pi / 2 * tl.sum(source_y) + side * along_y
    )


@triton.jit
def _folded(rows: tl.tensor, series: tl.tensor, degree: tl.constexpr) -> tuple[tl.tensor, ...]:
    x, y = tl.split(rows)
    norm = tl.sqrt(x * x + y * y)
    side = tl.where(norm > 0, tl.where(x < 0, -1, 1), 0).to(rows.dtype)
    inverse = side / tl.where(norm > 0, norm, 1)
    return (
        side,
        x * inverse,
        y * inverse,
        y * inverse * _angle_over_sine(x * inverse, series, degree),
    )


@triton.jit
def _pairwise_pull(
    rows: tl.tensor,
    sources: tl.tensor,
    gains: tl.tensor,
    pi: tl.tensor,
    series: tl.tensor,
    degree: tl.constexpr,
) -> tl.tensor:
    norms, source_norms = tl.sqrt(tl.sum(rows * rows, 1)), tl.sqrt(tl.sum(sources * sources, 1))
    directions = rows / tl.where(norms > 0, norms, 1)[:, None]
    others = sources / tl.where(source_norms > 0, source_norms, 1)[:, None]
    cosine = tl.dot(directions, tl.trans(others), input_precision="ieee", out_dtype=rows.dtype)
    sine = tl.sqrt(tl.abs(1 - cosine * cosine))
    acute = sine * _angle_over_sine(tl.abs(cosine), series, degree)
    supplement = tl.where(cosine < 0, acute, pi - acute)
    radial = tl.sum(sine * (gains * source_norms)[None, :], 1)
    pull = tl.dot(
        supplement, gains[:, None] * sources, input_precision="ieee", out_dtype=rows.dtype
    )
    return pull + radial[:, None] * directions


@triton.jit
def _angle_over_sine(cosine: tl.tensor, series: tl.tensor, degree: tl.constexpr) -> tl.tensor:
    value = tl.zeros_like(cosine)
    for power in tl.static_range(degree + 1):
        value = value * (2 * cosine - 1) + tl.load(series + degree - power)
    return value
