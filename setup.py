import re
from pathlib import Path

from setuptools import find_packages, setup

# Each lower bound is a version that docs/training.md lists as tested.
# Exported models need none of these. timm has DINOv3 from 1.0.20 on.
TRAIN = ["fvcore", "jinja2", "tensorboard", "timm>=1.0.20", "torch>=2.7"]
EXPORT = [*TRAIN, "onnx", "onnxruntime", "onnxscript"]
SERVE = ["onnx", "openvino"]
MEDICAL = ["SimpleITK>=2.4"]

setup(
    name="afa_d2",
    version=re.search(r'__version__ = "(.*)"', Path("afa_d2/__init__.py").read_text())[1],
    description="Attentive Feature Aggregation for Detectron2",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["afa_d2*"]), "afa_d2.configs"],
    package_dir={"afa_d2.configs": "configs"},
    package_data={"afa_d2": ["py.typed", "reporting/*.jinja"], "afa_d2.configs": ["**/*.yaml"]},
    # Detectron2 is left out on purpose: it is not on PyPI, and similar names there are not it.
    install_requires=[
        "affine>=3",  # for its @ operator
        "av>=17.1",  # the last release for Python 3.10
        "filelock>=3.30",  # for SoftFileLease
        "iopath",
        "matplotlib>=3.6",
        "numba",
        "opencv-python-headless",
        "pillow>=9.5",  # upstream Detectron2 0.6 does not import with Pillow 10
        "psutil",
        "pycocotools",
        "pyogrio",
        "pyyaml",
        "rasterio>=1.4",
        "scipy",
        "shapely>=2",
        "tabulate",
        "tqdm",
        "yacs",
    ],
    extras_require={
        "train": TRAIN,
        "export": EXPORT,
        "serve": SERVE,
        "medical": MEDICAL,
        "dev": [
            *EXPORT,
            *SERVE,
            *MEDICAL,
            "cityscapesscripts",
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-image",
            "tifffile",
        ],
    },
    entry_points={"console_scripts": ["afa-d2=afa_d2.cli:main"]},
)
