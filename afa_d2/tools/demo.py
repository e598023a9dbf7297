"""``make demo``: draw a small labelled dataset, train on it, score it and draw the predictions."""

import subprocess
import sys
from itertools import count
from pathlib import Path

import cv2
import numpy as np

CLASSES = {
    "background": (40, 40, 40),
    "disc": (230, 25, 75),
    "box": (60, 180, 75),
    "triangle": (0, 130, 200),
}


def draw_scene(rng: np.random.Generator, size: int = 128) -> tuple[np.ndarray, np.ndarray]:
    """Draw shapes that differ in contour and texture, and roughly in color.

    Args:
        rng: decides the positions and the colors.
        size: S, the height and width.

    Returns:
        An (S, S, 3) RGB image and its (S, S) labels.
    """
    image = cv2.resize(rng.uniform(90, 160, (3, 3, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    labels = np.zeros((size, size), np.uint8)
    rows, columns = np.indices(labels.shape)
    textures = {1: (rows // 3 + columns // 3) % 2, 2: rows // 3 % 2, 3: columns // 3 % 2}
    corners = {1: 40, 2: 4, 3: 3}
    for label in rng.permutation([1, 2, 3]).tolist():
        angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corners[label] + 1)
        outline = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.16, 0.3) * size
        outline += rng.uniform(0.15, 0.85, 2) * size
        inside = cv2.fillPoly(np.zeros_like(labels), [outline.astype(np.int32)], 1) > 0
        labels[inside] = label
        tint = rng.uniform(20, 70, 3) + 110 * (np.arange(3) == label - 1)
        image[inside] = tint + 70 * textures[label][inside, None]
    return (image + rng.normal(0, 5, image.shape)).clip(0, 255).astype(np.uint8), labels


def write_dataset(directory: Path, train: int = 200, val: int = 24, size: int = 128) -> None:
    """Write a synthetic dataset for ``DATASETS.FOLDER``.

    Args:
        directory: its root.
        train, val: the image count of each split.
        size: the images' height and width.
    """
    rng = np.random.default_rng(0)
    for split, image_count in (("train", train), ("val", val)):
        for index in range(image_count):
            image, labels = draw_scene(rng, size)
            for kind, pixels in (("images", image[..., ::-1]), ("masks", labels)):
                (directory / split / kind).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(directory / split / kind / f"{index:03d}.png"), pixels)
    lines = (f"{name} {red} {green} {blue}\n" for name, (red, green, blue) in CLASSES.items())
    (directory / "classes.txt").write_text("".join(lines))


def main() -> None:
    names = (f"demo_{number}" if number > 1 else "demo" for number in count(1))
    run = next(path for name in names if not (path := Path("output", name)).exists())
    write_dataset(run / "data")
    train = [sys.executable, "train_net.py", "--config-file", "folder/demo.yaml"]
    train += ["DATASETS.FOLDER", str(run / "data"), "OUTPUT_DIR", str(run)]
    predict = [str(Path(sys.executable).with_name("afa-d2")), "predict"]
    predict += ["--weights", str(run / "model_final.pth"), str(run / "data/val/images")]
    for command in train, [*predict, "--output", str(run / "predictions")]:
        print("$", *command, flush=True)
        if status := subprocess.call(command):
            sys.exit(status)
    print(f"The overlays are in {run / 'predictions' / 'overlays'}.")


if __name__ == "__main__":
    main()
