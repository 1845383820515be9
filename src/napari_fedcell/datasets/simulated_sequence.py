"""Time-lapse masks with known lineages, made by moving, deforming and dividing given outlines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

_VERTEX_COUNT = 32
_DISC_POSITIONS = np.linspace(-1, 1, 5)  # for collisions, a cell is a row of discs along its major axis
_RELAXATION_COUNT = 12
_HARMONICS = np.arange(2, 6)
_SHAPE_MEMORY = 0.9
_VELOCITY_MEMORY = 0.6
_MIN_VISIBLE_PIXELS = 12
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Dynamics:
    """Distances are in median cell radii, and times in frames."""

    speed: float = 0.25
    """The standard deviation of a typical cell's step along each axis."""
    drift: float = 0.3
    deformation: float = 0.04
    cycle_length: float = 60
    coverage: float = 0.2
    """The fraction of the field that cells cover at the start."""
    is_colony: bool = False
    """Whether cells are rods that start in the centre, grow in length only, and divide in the middle."""


@dataclass(frozen=True)
class SimulatedSequence:
    masks: np.ndarray
    """Axes TYX, with the track as each cell's label."""
    parent_track_ids: dict[int, int]


@dataclass
class _Cell:
    identity: tuple[int, ...]
    """The founder's number, followed by 0 or 1 for each division."""
    outline: np.ndarray
    position: complex
    angle: float
    age: float
    """The fraction of the cell cycle."""
    cycle_length: float
    motility: float
    harmonics: np.ndarray
    velocity: complex = 0


def extract_outlines(masks: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Each whole cell's outline as complex vertices around 0, with its major axis along the real axis."""
    outlines = []
    for mask in masks:
        for label in np.setdiff1d(mask, np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1], [0]])):
            contours = cv2.findContours(
                (mask == label).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
            )[0]
            vertices = max(contours, key=len)[:, 0] @ [1, 1j]
            if len(vertices) >= _VERTEX_COUNT:
                vertices = vertices[np.linspace(0, len(vertices), _VERTEX_COUNT, endpoint=False).astype(int)]
                vertices -= vertices.mean()
                outlines.append(vertices * np.exp(-0.5j * np.angle((vertices**2).sum())))
    return outlines


def simulate_sequence(
    outlines: Sequence[np.ndarray],
    dynamics: Dynamics,
    cell_count: int,
    frame_count: int,
    seed: int = 0,
    frame_step: int = 1,
) -> SimulatedSequence:
    """Simulate `frame_count` frames from about `cell_count` cells, and keep every `frame_step`-th."""
    rng = np.random.default_rng(seed)
    areas = [cv2.contourArea(_convert_to_points(outline).astype(np.float32)) for outline in outlines]
    radius = np.sqrt(np.median(areas) / np.pi)
    size = round(np.sqrt(cell_count * np.mean(areas) / dynamics.coverage))
    # Cells also live in a margin around the field, from which they enter.
    extent = np.sqrt(3 * cell_count * np.mean(areas)) if dynamics.is_colony else size + 8 * radius
    founder_count = cell_count if dynamics.is_colony else round(cell_count * (extent / size) ** 2)

    def draw_complex(count: int | None = None) -> np.ndarray:
        return np.asarray(rng.normal(size=count) + 1j * rng.normal(size=count))

    def create_cell(
        identity: tuple[int, ...], outline: np.ndarray, position: complex, angle: float, age: float
    ) -> _Cell:
        cycle_length = dynamics.cycle_length * rng.lognormal(0, 0.15)
        return _Cell(
            identity,
            outline,
            position,
            angle,
            age,
            cycle_length,
            rng.lognormal(0, 0.4),
            np.zeros(len(_HARMONICS), complex),
        )

    def divide_cell(cell: _Cell) -> list[_Cell]:
        vertices = _compute_vertices(cell, dynamics)
        direction = np.exp(1j * (cell.angle + rng.normal(0, 0.05 if dynamics.is_colony else 0.8)))
        distance = (
            np.ptp(vertices.real) / 4
            if dynamics.is_colony
            else np.abs(vertices).mean() * rng.uniform(0.7, 1.3)
        )
        asymmetry = rng.normal(0, 0.1)
        return [
            create_cell(
                (*cell.identity, index),
                cell.outline,
                cell.position + sign * distance * direction,
                cell.angle + rng.normal(0, 0.1 if dynamics.is_colony else 0.5),
                sign * asymmetry,
            )
            for index, sign in enumerate((-1, 1))
        ]

    cells = [
        create_cell(
            (index,),
            outlines[int(rng.integers(len(outlines)))],
            extent * complex(*rng.uniform(-0.5, 0.5, 2)),
            rng.uniform(0, 2 * np.pi),
            rng.random(),
        )
        for index in range(founder_count)
    ]
    for _ in range(3):
        _resolve_collisions(cells, dynamics)
    masks = []
    identities = []
    stage_offset = 0j
    for frame in range(frame_count):
        if frame % frame_step == 0:
            masks.append(_draw_cells(cells, dynamics, size, stage_offset))
            identities.append([cell.identity for cell in cells])
        stage_offset = 0.9 * stage_offset + dynamics.drift * radius * complex(draw_complex())
        for cell, noise in zip(cells, draw_complex(len(cells)), strict=True):
            cell.velocity = _VELOCITY_MEMORY * cell.velocity + np.sqrt(1 - _VELOCITY_MEMORY**2) * noise
            cell.position += dynamics.speed * radius * cell.motility * cell.velocity
            cell.angle += rng.normal(0, 2 * dynamics.deformation)
            cell.harmonics = (
                _SHAPE_MEMORY * cell.harmonics
                + dynamics.deformation * draw_complex(len(_HARMONICS)) * 2 / _HARMONICS
            )
            cell.age += 1 / cell.cycle_length + rng.normal(0, dynamics.deformation / 4)
        cells = [
            successor for cell in cells for successor in (divide_cell(cell) if cell.age >= 1 else [cell])
        ]
        _resolve_collisions(cells, dynamics)
    return _number_tracks(masks, identities)


def corrupt_masks(masks: np.ndarray, error_fraction: float, seed: int = 0) -> np.ndarray:
    """Number each frame at random, after `error_fraction` of its cells are missed, split or merged.

    A merge takes a close neighbour, if there is one, and counts as two errors.
    """
    rng = np.random.default_rng(seed)
    corrupted = np.array(masks)
    for mask in corrupted:
        labels = np.unique(mask[mask > 0])
        remaining_count = rng.binomial(len(labels), error_fraction)
        for label in rng.permutation(labels):
            if remaining_count <= 0:
                break
            remaining_count -= _corrupt_cell(mask, label, rng)
        mask[:] = np.append(0, rng.permutation(int(mask.max())) + 1)[mask]
    return corrupted


def _corrupt_cell(mask: np.ndarray, label: int, rng: np.random.Generator) -> int:
    """Modify `mask` in place, and return the number of cells that became wrong."""
    is_cell = mask == label
    if not is_cell.any():
        return 0
    surroundings = mask[cv2.dilate(is_cell.view(np.uint8), np.ones((9, 9), np.uint8)).view(bool) & ~is_cell]
    error = rng.choice(["missed", "split", "merged"] if surroundings.any() else ["missed", "split"])
    if error == "merged":
        mask[mask == np.bincount(surroundings[surroundings > 0]).argmax()] = label
        return 2
    if error == "missed":
        mask[is_cell] = 0
        return 1
    pixels = np.argwhere(is_cell)
    projections = pixels @ rng.normal(size=2)
    mask[tuple(pixels[projections > np.quantile(projections, rng.uniform(0.3, 0.7))].T)] = mask.max() + 1
    return 1


def _convert_to_points(vertices: np.ndarray) -> np.ndarray:
    return np.stack([vertices.real, vertices.imag], axis=-1)


def _compute_vertices(cell: _Cell, dynamics: Dynamics) -> np.ndarray:
    """The grown and deformed outline, before rotation. Its area doubles during the cycle."""
    growth = 2 ** (cell.age - 0.5)
    outline = cell.outline
    outline = outline.real * growth + 1j * outline.imag if dynamics.is_colony else outline * np.sqrt(growth)
    return outline * np.exp((np.exp(1j * np.outer(np.angle(cell.outline), _HARMONICS)) @ cell.harmonics).real)


def _resolve_collisions(cells: list[_Cell], dynamics: Dynamics) -> None:
    vertices = np.array([_compute_vertices(cell, dynamics) for cell in cells])
    radii = np.ptp(vertices.imag, axis=1) / 2
    half_lengths = np.maximum(np.ptp(vertices.real, axis=1) / 2 - radii, 0)
    positions = np.array([cell.position for cell in cells])
    angles = np.array([cell.angle for cell in cells])
    pairs = KDTree(_convert_to_points(positions)).query_pairs(
        2.2 * np.quantile(half_lengths + radii, 0.98), output_type="ndarray"
    )
    first, second = pairs.T
    for _ in range(_RELAXATION_COUNT):
        arms = np.outer(half_lengths * np.exp(1j * angles), _DISC_POSITIONS)
        discs = positions[:, None] + arms
        offsets = (discs[first, :, None] - discs[second, None, :]).reshape(
            len(pairs), len(_DISC_POSITIONS) ** 2
        )
        closest = np.abs(offsets).argmin(axis=1)
        offsets = offsets[np.arange(len(pairs)), closest]
        forces = (
            0.3
            * np.maximum(radii[first] + radii[second] - np.abs(offsets), 0)
            * np.exp(1j * np.angle(offsets))
        )
        for rows, disc_indices, sign in zip(
            pairs.T, np.divmod(closest, len(_DISC_POSITIONS)), (1, -1), strict=True
        ):
            np.add.at(positions, rows, sign * forces)
            torques = (arms[rows, disc_indices].conj() * sign * forces).imag
            np.add.at(angles, rows, 2 * torques / (half_lengths[rows] + radii[rows]) ** 2)
    for cell, position, angle in zip(cells, positions, angles, strict=True):
        cell.position = position
        cell.angle = angle


def _draw_cells(cells: list[_Cell], dynamics: Dynamics, size: int, stage_offset: complex) -> np.ndarray:
    """Label each cell with its index plus 1. The cores are drawn last, so that no cell hides another."""
    mask = np.zeros((size, size), np.uint16)
    outlines = [_compute_vertices(cell, dynamics) * np.exp(1j * cell.angle) for cell in cells]
    for scale in (1, 0.7):
        for label, (cell, outline) in enumerate(zip(cells, outlines, strict=True), 1):
            points = _convert_to_points(scale * outline + cell.position + stage_offset) + size / 2
            cv2.fillPoly(mask, [(points * 2**_SUBPIXEL_BITS).astype(np.int32)], label, shift=_SUBPIXEL_BITS)
    mask[(np.bincount(mask.ravel()) < _MIN_VISIBLE_PIXELS)[mask]] = 0
    return mask


def _number_tracks(masks: list[np.ndarray], identities: list[list[tuple[int, ...]]]) -> SimulatedSequence:
    """A cell that re-enters starts a new track. An only visible daughter continues its parent's track."""
    parent_track_ids: dict[int, int] = {}
    previous: dict[tuple[int, ...], int] = {}
    for mask, frame_identities in zip(masks, identities, strict=True):
        visible = {
            frame_identities[label - 1]: label for label in np.flatnonzero(np.bincount(mask.ravel())) if label
        }
        ancestors = {
            identity: previous.get(identity) or previous.get(identity[:-1], 0) for identity in visible
        }
        successor_counts = np.bincount([0, *ancestors.values()])
        track_ids = np.zeros(len(frame_identities) + 1, mask.dtype)
        previous = {}
        for identity, track_id in ancestors.items():
            if not track_id or successor_counts[track_id] > 1:
                parent_track_ids[len(parent_track_ids) + 1] = track_id
                track_id = len(parent_track_ids)
            previous[identity] = track_ids[visible[identity]] = track_id
        mask[:] = track_ids[mask]
    return SimulatedSequence(np.array(masks), parent_track_ids)
