"""Create a Python environment that holds conda-forge's Detectron2, without needing a conda tool.

    python create_env.py PREFIX auto|cpu|cuda

Run by ``make setup`` with py-rattler, conda's solver and installer as a library.
"""

import asyncio
import os
import sys

from rattler import VirtualPackage, VirtualPackageOverrides, install, solve
from rattler.exceptions import SolverError

# What Detectron2's CUDA build needs; assumed for a machine that has no driver to ask.
CUDA = "12.9"


def machine() -> tuple[list[VirtualPackage], bool]:
    packages = VirtualPackage.detect(VirtualPackageOverrides.from_env())
    return packages, any(x.into_generic().name.normalized == "__cuda" for x in packages)


async def create(prefix: str, build: str) -> None:
    if build not in ("auto", "cpu", "cuda"):
        sys.exit(f"error: BUILD is {build!r}; set it to auto, cpu or cuda.")
    if build == "cuda" and not machine()[1]:
        os.environ["CONDA_OVERRIDE_CUDA"] = CUDA
    packages, has_gpu = machine()
    if build == "auto":
        build = "cuda" if has_gpu else "cpu"
    print(f"Installing Detectron2 0.6 ({build} build) and PyTorch from conda-forge into {prefix}")
    specs = [f"detectron2 ==0.6 {build}*", f"pytorch >=2.7 {build}*", "python >=3.11", "pip"]
    try:
        records = await solve(["conda-forge"], specs, virtual_packages=packages)
    except SolverError as error:
        sys.exit(
            f"{error}\nerror: conda-forge has no {build} build for this machine. The CUDA build "
            "needs Linux and a driver for CUDA 12. Try `make setup BUILD=cpu`, or install "
            "Detectron2 yourself and run `pip install .`."
        )
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(*sys.argv[1:]))
