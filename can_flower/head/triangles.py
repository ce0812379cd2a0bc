"""Symmetric matrices, held as the rows of their lower triangle, end to end."""

import math

import torch
from torch import Tensor

PANEL_ROWS = 384


def triangle_size(width: int) -> int:
    return width * (width + 1) // 2


def _rows(panel: Tensor, first: int = 0) -> list[Tensor]:
    """Return views of a panel's rows, each as far as the diagonal. The panel starts at the matrix's row ``first``."""
    return [row[: index + 1] for index, row in enumerate(panel, start=first)]


def positions(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the indices in a triangle of these entries of the square."""
    low = rows.minimum(columns)
    high = rows.maximum(columns)
    return high * (high + 1) // 2 + low


def diagonal_positions(length: int) -> Tensor:
    """Where the diagonal lies in a triangle of this length."""
    rows = torch.arange(math.isqrt(2 * length))
    return positions(rows, rows)


def diagonal(triangle: Tensor) -> Tensor:
    return triangle[diagonal_positions(len(triangle))]


def as_triangle(matrix: Tensor) -> Tensor:
    """Return a square's lower triangle. A triangle is returned as it is, not copied."""
    return matrix if matrix.ndim == 1 else torch.cat(_rows(matrix))


def lower_square(matrix: Tensor) -> Tensor:
    """Return a new square with this lower triangle, and zeros above the diagonal."""
    triangle = as_triangle(matrix)
    width = math.isqrt(2 * len(triangle))
    square = triangle.new_zeros(width, width)
    for row, values in zip(_rows(square), triangle.split(list(range(1, width + 1))), strict=True):
        row.copy_(values)
    return square


def as_square(matrix: Tensor) -> Tensor:
    """Return the symmetric matrix as a new square in float64."""
    lower = lower_square(matrix).double()
    return lower + lower.tril(-1).T


def add_product(triangle: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add the symmetric leftᵀ·right in place, with half of the arithmetic and no whole square in memory."""
    for first in range(0, left.shape[1], PANEL_ROWS):
        end = min(first + PANEL_ROWS, left.shape[1])
        panel = left[:, first:end].T @ right[:, :end]
        triangle[triangle_size(first) : triangle_size(end)] += torch.cat(_rows(panel, first))
    return triangle
