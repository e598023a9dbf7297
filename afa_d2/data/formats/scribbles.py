"""Deciding whether the pixels outside all shapes are background, or unlabeled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..label_space import UNCOVERED, Pixel
from ..scan import SampleScan
from .loading import LoadedDataset

_UNCOVERED_PIXEL = Pixel("named", name=UNCOVERED)
_IGNORED_PIXEL = Pixel("named", name=None)
# Of a source's images, at least this fraction must have background strokes.
_MIN_SCRIBBLED_FRACTION = 1 / 3
_UNCLEAR_WARNING = (
    "{count} images have background drawn outside other shapes, but in the others it is left "
    "uncovered, so uncovered pixels are read as background: {items}. If the labels are scribbles, "
    "add `unlabelled_pixels: ignore` to the manifest."
)


def apply_scribble_policy(dataset: LoadedDataset, scans: dict[str, list[SampleScan]]) -> None:
    """Ignore the uncovered pixels of each source that holds scribbles.

    Args:
        dataset: its samples are replaced in place.
        scans: by split. Their counts are updated in place.
    """
    positions_by_source = defaultdict(list)
    for split, samples in dataset.samples.items():
        for index, sample in enumerate(samples):
            if sample.annotations and scans[split][index].mask:
                positions_by_source[sample.source_index].append((split, index))
    for source_index, positions in positions_by_source.items():
        source = dataset.manifest.sources[source_index]
        source_scans = [scans[split][index] for split, index in positions]
        policy = source.unlabelled_pixels
        if policy == "auto" and _is_mostly_uncovered(source_scans):
            scribbled = [
                (x, index) for x, index in positions if scans[x][index].has_background_strokes
            ]
            if len(scribbled) >= max(
                _MIN_SCRIBBLED_FRACTION * len(positions), min(len(positions), 2)
            ):
                policy = "ignore"
            else:
                for split, index in scribbled:
                    dataset.accounting.add_warning(
                        _UNCLEAR_WARNING, dataset.samples[split][index].label_path
                    )
        if policy != "ignore":
            continue
        dataset.accounting.notes.append(
            f"Scribbles: in {source.labels}, pixels outside all shapes are ignored."
        )
        for (split, index), scan in zip(positions, source_scans, strict=True):
            sample = dataset.samples[split][index]
            assert sample.annotations and scan.mask
            annotations = replace(sample.annotations, ignores_uncovered=True)
            dataset.samples[split][index] = replace(sample, annotations=annotations)
            counts = Counter(scan.mask.counts)
            counts[_IGNORED_PIXEL] += counts.pop(_UNCOVERED_PIXEL, 0)
            scan.mask = scan.mask._replace(counts=+counts)


def _is_mostly_uncovered(scans: Sequence[SampleScan]) -> bool:
    masks = [scan.mask for scan in scans if scan.mask]
    uncovered_count = sum(mask.counts.get(_UNCOVERED_PIXEL, 0) for mask in masks)
    return 2 * uncovered_count > sum(sum(mask.counts.values()) for mask in masks)
