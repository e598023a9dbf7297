"""CamVid, Dubai and Nuclei as custom dataset directories."""

import shutil
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from afa_d2.data.datasets.camvid import CAMVID
from afa_d2.utils.sequences import subsample_evenly

_SUBSET_FRAME_COUNTS = {"train": 30, "val": 20}
_RESAMPLING = {"images": Image.Resampling.BICUBIC, "masks": Image.Resampling.NEAREST}


class Dataset(NamedTuple):
    directory: Path
    evaluation_split: str  # "test" if the dataset has that split, otherwise "val"
    is_rotation_invariant: bool  # prior knowledge for the smp baseline; afa_d2 does not read it


def add_data_arguments(parser):
    """Add the positional arguments that `prepare_real_datasets` takes."""
    parser.add_argument("data_root", type=Path, help="contains CamVid, Dubai and Nuclei")
    parser.add_argument("work_directory", type=Path, help="receives derived datasets and runs")


def prepare_real_datasets(data_root: Path, work_directory: Path) -> dict[str, Dataset]:
    """Link CamVid into the custom dataset layout, and return the three datasets by name.

    Args:
        data_root: contains ``CamVid`` in the SegNet tutorial's layout, ``Dubai`` and ``Nuclei``.
        work_directory: receives ``camvid/``, which consists of symbolic links.
    """
    camvid = work_directory / "camvid"
    if not camvid.exists():
        source = data_root / "CamVid"
        for split in ("train", "val", "test"):
            (camvid / split).mkdir(parents=True)
            (camvid / split / "images").symlink_to((source / split).resolve())
            (camvid / split / "masks").symlink_to((source / f"{split}annot").resolve())
        (camvid / "classes.txt").write_text("\n".join([*CAMVID.names, "ignore"]))
    return {
        "CamVid": Dataset(camvid, "test", is_rotation_invariant=False),
        "Dubai": Dataset(data_root / "Dubai", "val", is_rotation_invariant=True),
        "Nuclei": Dataset(data_root / "Nuclei", "val", is_rotation_invariant=True),
    }


def prepare_camvid_subset(camvid: Dataset, work_directory: Path, size: tuple[int, int]) -> Dataset:
    """Write 30 training and 20 validation frames of CamVid, evenly spaced and resized.

    Args:
        camvid: the full dataset, from `prepare_real_datasets`.
        work_directory: receives ``scenes_<height>/``.
        size: (height, width) of the written frames.
    """
    height, width = size
    directory = work_directory / f"scenes_{height}"
    if not directory.exists():
        for split, frame_count in _SUBSET_FRAME_COUNTS.items():
            for subdirectory, resampling in _RESAMPLING.items():
                target = directory / split / subdirectory
                target.mkdir(parents=True)
                paths = sorted((camvid.directory / split / subdirectory).iterdir())
                for path in subsample_evenly(paths, frame_count):
                    resized = Image.open(path).resize((width, height), resampling)
                    resized.save(target / path.name, quality=90)
        shutil.copy(camvid.directory / "classes.txt", directory)
    return Dataset(directory, "val", is_rotation_invariant=False)
