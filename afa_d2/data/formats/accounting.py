"""The record of what became of each file and annotation of a dataset."""

from collections import defaultdict
from collections.abc import Iterable

from ...utils.errors import format_truncated_list
from ..sample import Sample
from .file_index import File
from .manifest import SPLITS


class Accounting:
    """
    Attributes:
        skipped: the reason for each path, or for each ``path#<annotation index>``.
        errors: by split. They stop a command that reads that split.
        failed_paths: the files that an error is about.
        metadata_paths: class lists, split lists and other files that are read but hold no sample.
        notes: decisions that a user should know of.
    """

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.errors: dict[str, list[str]] = {split: [] for split in SPLITS}
        self.failed_paths: set[str] = set()
        self.metadata_paths: set[str] = set()
        self.notes: list[str] = []
        self._warnings: dict[str, dict[str, None]] = defaultdict(dict)
        self._annotation_counts: dict[str, int] = {}
        self._default_outcomes: dict[str, tuple[str, str]] = {}
        self._skipped_annotations: dict[str, set[int]] = defaultdict(set)

    def skip_path(self, path: str, reason: str, warning: str = "") -> None:
        """Record that a file is not used.

        Args:
            path: absolute.
            reason: a short phrase.
            warning: as for `add_warning`, if the user may not intend this.
        """
        self.skipped[path] = reason
        if warning:
            self.add_warning(warning, path)

    def declare_annotations(self, path: str, count: int) -> None:
        self._annotation_counts[path] = count

    def set_default_outcome(self, path: str, reason: str, warning: str) -> None:
        """`skip_annotation` for those of a file that no sample has in the end."""
        self._default_outcomes[path] = reason, warning

    def skip_annotation(self, path: str, index: int, reason: str, warning: str = "") -> None:
        """`skip_path` for the annotation at ``index`` of a file."""
        self._skipped_annotations[path].add(index)
        self.skip_path(f"{path}#{index}", reason, warning)

    def skip_sample(self, sample: Sample, reason: str, warning: str = "") -> None:
        """`skip_path` for a sample's files and annotations, unless another sample uses them."""
        self._skipped_annotations[sample.label_path].update(sample.annotation_indices)
        for path in (sample.label_path, *sample.extra_paths):
            self.skipped.setdefault(path, reason)
        self.skip_path(sample.image_path, reason, warning)

    def add_warning(self, template: str, item: str = "") -> None:
        """Add an item to a warning.

        Args:
            template: the message, where ``{count}`` and ``{items}`` stand for all its items.
            item: a path or a name.
        """
        self._warnings[template][item] = None

    def add_error(self, split: str, message: str, *paths: str) -> None:
        if message not in self.errors[split][-50:]:
            self.errors[split].append(message)
        self.failed_paths.update(paths)

    def format_warnings(self) -> list[str]:
        return [
            template.replace("{count}", str(len(items))).replace(
                "{items}", format_truncated_list(items)
            )
            for template, items in self._warnings.items()
        ]

    def list_unused_files(self, files: Iterable[File], samples: Iterable[Sample]) -> list[File]:
        """Return the files that have no outcome yet."""
        paths = self._collect_used_paths(samples) | self.failed_paths
        return [file for file in files if file.path not in paths and file.path not in self.skipped]

    def finalize(self, files: Iterable[File], samples: list[Sample]) -> None:
        """Assert that the final samples and the skipped items add up to all that was found."""
        for path in self._collect_used_paths(samples) & self.skipped.keys():
            del self.skipped[path]
        unused_files = self.list_unused_files(files, samples)
        assert not unused_files, f"Neither used nor skipped: {format_truncated_list(unused_files)}"
        indices = defaultdict(set, {key: set(x) for key, x in self._skipped_annotations.items()})
        for sample in samples:
            indices[sample.label_path].update(sample.annotation_indices)
        for path, count in self._annotation_counts.items():
            if path in self._default_outcomes and path not in self.failed_paths:
                for index in sorted(set(range(count)) - indices[path]):
                    self.skip_annotation(path, index, *self._default_outcomes[path])
                    indices[path].add(index)
            is_complete = len(indices[path]) == count or path in self.failed_paths
            assert is_complete, f"{path}: {len(indices[path])} of {count} annotations accounted for"

    def _collect_used_paths(self, samples: Iterable[Sample]) -> set[str]:
        paths = set(self.metadata_paths)
        for sample in samples:
            paths.update((sample.image_path, sample.label_path, *sample.extra_paths))
        return paths
