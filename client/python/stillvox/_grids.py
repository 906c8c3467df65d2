"""Brings a mask or map that is stored in another orientation into its image's."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from stillvox import _arrays
from stillvox._arrays import Array

# In voxels. client/formats/reorientation.cc gives the reason.
_TOLERANCE = 0.25


class Reorientation(NamedTuple):
    """The image's axis i is the map's axis `order[i]`, reversed if i is in `flips`."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[int, ...] = ()

    def apply(self, array: Array, rank: int) -> Array:
        """The map as an image of `rank` axes has it."""
        if self == Reorientation():
            return array
        array = np.flip(np.moveaxis(_with_rank(array, 3), self.order, range(3)), self.flips)
        return array.reshape(array.shape[:rank]) if rank < array.ndim == 3 else array

    def undo(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Such an array as the map of that shape was stored."""
        if self == Reorientation():
            return array
        flipped = np.flip(_with_rank(array, 3), self.flips)
        return np.moveaxis(flipped, range(3), self.order).reshape(shape)


def _with_rank(array: Array, rank: int) -> Array:
    return array[(..., *[None] * (rank - array.ndim))]


def _affines(image: Any) -> list[Array]:  # noqa: ANN401
    """A nibabel image's affine and then its qform; none if it does not say where it lies."""
    if not _arrays.is_nibabel(image):
        return []
    found = [image.affine]
    if hasattr(image.header, "get_qform"):
        if image.header["qform_code"] > 0:
            found.append(image.header.get_qform())
        elif image.header["sform_code"] <= 0:
            return []
    return [
        affine[:3]
        for affine in found
        if affine is not None and np.isfinite(affine).all() and affine[:3, :3].any()
    ]


def _describe(extents: Array, affine: Array) -> str:
    rows = "; ".join(" ".join(f"{value + 0:.5g}" for value in row) for row in affine)
    return f"{'x'.join(map(str, extents))} with the affine [{rows}]"


def find_reorientation(companion: Any, image: Any, what: str) -> Reorientation:  # noqa: ANN401
    """Where either has no geometry, their voxels are taken to be in the same order."""
    if not (theirs := _affines(companion)) or not (ours := _affines(image)):
        return Reorientation()
    extents, their_extents = (np.array([*each.shape, 1, 1][:3]) for each in (image, companion))
    corners = np.array([*itertools.product(*((0, n - 1) for n in extents))])
    for our, their in itertools.product(ours, theirs):
        tolerance = _TOLERANCE * np.linalg.norm(our[:, :3], axis=0).min()
        places = corners @ our[:, :3].T + our[:, 3]
        for order in itertools.permutations(range(3)):
            if not np.array_equal(their_extents[[*order]], extents):
                continue
            for flipped in itertools.product((False, True), repeat=3):
                indices = np.where(flipped, extents - 1 - corners, corners)
                apart = indices @ their[:, order].T + their[:, 3] - places
                if np.linalg.norm(apart, axis=1).max() <= tolerance:
                    return Reorientation(order, tuple(i for i in range(3) if flipped[i]))
    raise ValueError(
        f"the {what} lies on another grid than the image: it is "
        f"{_describe(their_extents, theirs[0])}, and the image is {_describe(extents, ours[0])}; "
        "resample it, or pass a plain array if its voxels already match the image's"
    )


def oriented_array(companion: object, image: object, what: str) -> Array:
    """The voxels of a mask or map, in the order of the image's."""
    array = _arrays.to_array(companion, what)
    return find_reorientation(companion, image, what).apply(array, getattr(image, "ndim", 3))
