"""The dataset registry, which works without Detectron2 and is mirrored into its catalogs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..utils.errors import UserError
from .label_space import LabelSpace, build_unnamed_label_space, generate_colors

# Detectron2's dataset dict: "file_name", and "sem_seg_file_name" unless the split is unlabeled.
Record = dict[str, Any]


@dataclass(frozen=True)
class _Dataset:
    """A registered dataset, and the function that ``DatasetCatalog.get`` calls for it."""

    name: str
    load: Callable[[], list[Record]]
    metadata: dict[str, Any]

    def __call__(self) -> list[Record]:
        from .records import load_records  # both import this module
        from .virtual_paths import convert_record

        return [convert_record(record) for record in load_records(self.name)]


_datasets: dict[str, _Dataset] = {}
# The module ``detectron2.data``, after `attach_detectron2_catalogs`.
_detectron2_data: Any = None


def attach_detectron2_catalogs() -> None:
    """Mirror all present and future datasets into Detectron2's catalogs, and read from those."""
    global _detectron2_data
    if _detectron2_data is None:
        _detectron2_data = import_module("detectron2.data")
        for dataset in _datasets.values():
            _add_to_catalogs(dataset)


def register_dataset(
    name: str,
    load: Callable[[], list[Record]],
    space: LabelSpace,
    evaluator_type: str = "sem_seg",
    **metadata: Any,
) -> None:
    """Register a dataset, replacing any of the same name.

    Args:
        name: for ``DATASETS.TRAIN`` and ``DATASETS.TEST``.
        load: returns the records; called whenever they are needed.
        space: the classes, and how the masks encode them.
        evaluator_type: a key of the table in ``evaluation/build.py``.
        metadata: further entries for ``MetadataCatalog``.
    """
    standard_metadata = {
        "stuff_classes": list(space.names),
        "stuff_colors": list(space.colors),
        "ignore_label": space.ignore,
        "label_space": space,
        "afa_evaluator_type": evaluator_type,
        # Detectron2's training scripts choose by this key, and have no evaluator for boundaries.
        "evaluator_type": evaluator_type if evaluator_type == "afa_boundary" else "sem_seg",
    }
    _attach_for_custom_name(name)
    _datasets[name] = _Dataset(name, load, standard_metadata | metadata)
    if _detectron2_data:
        _add_to_catalogs(_datasets[name])


def get_metadata(name: str) -> Mapping[str, Any]:
    """Return a dataset's metadata; empty for an unknown name."""
    if _detectron2_data:
        return _detectron2_data.MetadataCatalog.get(name).as_dict()
    return _datasets[name].metadata if name in _datasets else {}


def get_records(name: str) -> list[Record]:
    """Return a dataset's records with the paths of the stored files."""
    from .virtual_paths import restore_record  # which imports this module

    load = _detectron2_data.DatasetCatalog[name] if _detectron2_data else _datasets[name]
    if isinstance(load, _Dataset):
        return load.load()
    return [restore_record(record) for record in load()]


def get_evaluator_type(name: str) -> str:
    """Return which evaluator scores the dataset ``name``, such as "afa_cityscapes"."""
    metadata = get_metadata(name)
    return metadata.get("afa_evaluator_type", metadata.get("evaluator_type", "sem_seg"))


def get_label_space(name: str) -> LabelSpace:
    """Return the classes of a dataset registered here, or with Detectron2's standard metadata."""
    _attach_for_custom_name(name)
    known_names = _detectron2_data.DatasetCatalog if _detectron2_data else _datasets
    if name not in known_names:
        choices = sorted(x for x in known_names if x.startswith("afa_") and "@" not in x)
        raise UserError(f"There is no dataset {name!r}. Choose one of: {', '.join(choices)}.")
    metadata = get_metadata(name)
    if "label_space" in metadata:
        return metadata["label_space"]
    if "stuff_classes" not in metadata:
        raise UserError(
            f"The dataset {name} has no class names. Set "
            f"MetadataCatalog.get({name!r}).stuff_classes = [...]"
        )
    names = tuple(metadata["stuff_classes"])
    colors = metadata.get("stuff_colors")
    return LabelSpace(
        names,
        tuple(map(tuple, colors)) if colors else generate_colors(len(names)),
        ignored_values=(metadata.get("ignore_label", 255),),
        ignored_colors=(),
        has_color_masks=bool(colors),
    )


def infer_label_space(class_count: int, dataset_names: Iterable[str]) -> LabelSpace:
    """Return classes for weights that store no class names.

    Args:
        class_count: the number of output channels.
        dataset_names: the first with that many classes names them; otherwise they are numbered.
    """
    for metadata in map(get_metadata, dataset_names):
        names = metadata.get("stuff_classes", ())
        if len(names) == class_count:
            colors = metadata.get("stuff_colors") or generate_colors(class_count)
            return LabelSpace(tuple(names), tuple((r, g, b) for r, g, b in colors))
    return build_unnamed_label_space(class_count)


def _attach_for_custom_name(name: str) -> None:
    """Only the ``afa_*`` datasets must be usable without importing PyTorch."""
    if not name.startswith("afa_") and _detectron2_data is None and find_spec("detectron2"):
        attach_detectron2_catalogs()


def _add_to_catalogs(dataset: _Dataset) -> None:
    _detectron2_data.DatasetCatalog.pop(dataset.name, None)
    _detectron2_data.MetadataCatalog.pop(dataset.name, None)
    _detectron2_data.DatasetCatalog.register(dataset.name, dataset)
    _detectron2_data.MetadataCatalog.get(dataset.name).set(**dataset.metadata)
