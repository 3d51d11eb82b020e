"""Change a batch of images at random, and their masks with them."""

import math

import torch
import torch.nn.functional as F

_TURN, _STRETCH, _MOVE = math.radians(12), 1.2, 0.08  # at strength 1; the last is a share of the side
_LIGHT, _SATURATION = 0.2, 0.3


def shifted(pixels: torch.Tensor, moves: torch.Tensor, mirrored: torch.Tensor) -> torch.Tensor:
    """Shift each NHWC image by its own rows and columns, reflecting at the border, and mirror some: one gather."""
    count, height, width = pixels.shape[:3]
    rows, columns = (
        side - 1 - (side - 1 - (torch.arange(side, device=moves.device) + move[:, None]).abs()).abs()
        for side, move in zip((height, width), moves, strict=True)
    )
    columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    sources = (rows[:, :, None] * width + columns[:, None]).view(count, -1, 1).expand(-1, -1, pixels.shape[3])
    return pixels.flatten(1, 2).gather(1, sources).view(pixels.shape)


def random_moves(shares: torch.Tensor, shape: tuple[int, int], generator: torch.Generator | None) -> torch.Tensor:
    """Rows and columns for each image, up to its share of each side."""
    reach = (shares * torch.tensor(shape)[:, None]).round()
    return ((torch.rand(reach.shape, generator=generator) * (2 * reach + 1)).floor() - reach).long()


def zoomed(images: torch.Tensor, zoom: float, draws: torch.Tensor, mode: str, window: float = 1) -> torch.Tensor:
    """A window of each NCHW image, up to 1 + `zoom` times smaller or a little larger. `draws` are 3 from -1 to 1.

    With a `window` under 1 the result has that share of each side, and its scale varies to both sides of the image's.
    """
    scales = window * (1 + zoom) ** (0.6 * draws[:, 0] - 0.4 * (window == 1))
    shape = [*images.shape[:2], *(round(window * side) for side in images.shape[2:])]
    centres = (1 - scales).abs()[:, None] * draws[:, 1:]
    maps = torch.cat([scales[:, None, None] * torch.eye(2, device=draws.device), centres[..., None]], 2)
    return F.grid_sample(images, F.affine_grid(maps, shape, False), mode, "reflection", False)


def relit(images: torch.Tensor, jitter: float, draws: torch.Tensor) -> torch.Tensor:
    """Other brightness and contrast for NCHW images from 0 to 255. `draws` are 2 from -1 to 1."""
    brightness, contrast = ((1 + jitter) ** draws).T[..., None, None, None]
    return torch.addcmul(
        images.mean((1, 2, 3), True) * brightness * (1 - contrast), images, brightness * contrast
    ).clamp_(0, 255)


def distorted(images: torch.Tensor, strengths: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """Other light and saturation for NCHW images in any units; the first half is also turned, stretched and moved.

    Resampling blurs, so the second half stays sharp. The generator is one of the images' device.
    """
    draws = strengths * (2 * torch.rand(8, len(images), generator=generator, device=images.device) - 1)
    half, (height, width) = (len(images) + 1) // 2, images.shape[2:]
    turn, (wide, high), (right, down) = (
        _TURN * draws[0, :half],
        _STRETCH ** draws[1:3, :half],
        2 * _MOVE * draws[3:5, :half],
    )
    cos, sin = turn.cos(), turn.sin()  # the grid's units are half of each side
    maps = torch.stack(
        [wide * cos, -high * sin * height / width, right, wide * sin * width / height, high * cos, down], 1
    )
    grid = F.affine_grid(maps.view(half, 2, 3), [half, *images.shape[1:]], False)
    moved = images.clone()
    moved[:half] = F.grid_sample(images[:half], grid, "bilinear", "reflection", False)
    contrast, brightness, saturation = draws[5:, :, None, None, None]
    colours: torch.Tensor = (moved - moved.mean(1, True)) * (_SATURATION * saturation)
    light: torch.Tensor = _LIGHT * (contrast * (moved - images.mean()) + brightness * images.std())
    return moved + colours + light


def spliced(images: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """Each NCHW image with the right part of its neighbour: a new picture for a teacher, but with no label."""
    seam = round(images.shape[3] * float(torch.empty(()).uniform_(0.25, 0.75, generator=generator)))
    return torch.cat([images[..., :seam], images[..., seam:].roll(1, 0)], 3)
