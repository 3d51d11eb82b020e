"""The smaller input sizes that are worth trying."""

_LEAST_SHARE = 0.35  # of each side
_STEPS = 14  # at most, from the size to nothing


def smaller_sizes(height: int, width: int, stretches: bool) -> list[tuple[int, int]]:
    """From the largest down, in steps of a power of two, since strides leave other sizes with wasted border.

    The shape stays, to the nearest pixel. If images are stretched to it anyway, the shorter side is rounded too.
    """
    longer, shorter = max(height, width), min(height, width)
    step = max(2, 1 << ((longer - 1) // _STEPS).bit_length())
    fine = min(step, shorter & -shorter) if stretches else 1
    sides = (side for side in range((longer - 1) // step * step, 0, -step) if side >= _LEAST_SHARE * longer)
    pairs = ((side, max(1, round(shorter * side / longer / fine)) * fine) for side in sides)
    return [pair if height >= width else pair[::-1] for pair in pairs]
