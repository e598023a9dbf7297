"""A raster's georeference: an affine transform, ground control points (GCPs), or RPCs."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..data.readers.rasters import open_with_gdal
from ..utils.errors import UserError
from ..utils.file_io import compute_digest

_LONGITUDE_LATITUDE = "OGC:CRS84"
# GCP and RPC transforms are nonlinear, so a straight edge gets a vertex every this many pixels.
_VERTEX_SPACING = 32


@dataclass(frozen=True)
class Georeference:
    """The rasterio dataset attributes of the same names. ``gcp_crs`` is the CRS of ``gcps``."""

    crs: Any
    transform: Any
    gcps: list[Any]
    gcp_crs: Any
    rpcs: Any

    @classmethod
    def from_dataset(cls, dataset: Any) -> "Georeference":
        gcps, gcp_crs = dataset.gcps
        return cls(dataset.crs, dataset.transform, gcps, gcp_crs, dataset.rpcs)

    @property
    def is_defined(self) -> bool:
        return bool(self.crs or self.gcps or self.rpcs) or not self.transform.is_identity

    def compute_digest(self) -> str:
        points = [(point.row, point.col, point.x, point.y, point.z) for point in self.gcps]
        rpcs = self.rpcs.to_dict() if self.rpcs else None
        return compute_digest([self.crs, tuple(self.transform), points, self.gcp_crs, rpcs])

    def get_creation_options(self) -> dict[str, Any]:
        """Return the arguments of ``rasterio.open`` that write this georeference."""
        from rasterio.crs import CRS  # slow to import

        options = {"crs": self.crs, "rpcs": self.rpcs}
        if not self.transform.is_identity:
            options["transform"] = self.transform
        elif self.gcps:
            options.update(gcps=self.gcps, crs=self.gcp_crs or CRS())
        return options

    def reproject_polygons(self, polygons: list[Any]) -> list[Any]:
        """Return polygons in longitude and latitude, or in the raster's units if it has no CRS.

        As in GDAL, an affine transform takes precedence over GCPs, and those over RPCs.

        Args:
            polygons: GeoJSON polygons along pixel edges, to which `transform` has been applied.
                They may be modified in place.
        """
        from rasterio.warp import transform_geom  # slow to import

        crs = self.crs
        if self.transform.is_identity and (self.gcps or self.rpcs):
            self._apply_gcps_or_rpcs(polygons)
            crs = self.gcp_crs if self.gcps else None  # RPCs give longitude and latitude
        if crs:
            polygons = transform_geom(crs, _LONGITUDE_LATITUDE, polygons)
        return polygons

    def _apply_gcps_or_rpcs(self, polygons: list[Any]) -> None:
        """Map pixel coordinates through the GCPs or the RPCs, in place."""
        from rasterio._err import CPLE_BaseError  # which rasterio does not wrap here
        from rasterio.transform import GCPTransformer, RPCTransformer

        # Without an elevation model, the RPC height offset estimates the terrain height.
        height = 0 if self.gcps else self.rpcs.height_off
        try:
            transformer = GCPTransformer(self.gcps) if self.gcps else RPCTransformer(self.rpcs)
        except (CPLE_BaseError, ValueError) as error:
            raise UserError(f"its GCPs or RPCs define no transform ({error})") from error
        with transformer:
            for polygon in polygons:
                rings = []
                for ring in polygon["coordinates"]:
                    columns, rows = _densify_ring(ring).T
                    heights = np.full(len(rows), height)
                    xs, ys = transformer.xy(rows, columns, zs=heights, offset="ul")
                    points = np.column_stack([xs, ys])
                    if not np.isfinite(points).all():
                        raise UserError("its GCPs or RPCs give no coordinates for some pixels")
                    rings.append(points.tolist())
                polygon["coordinates"] = rings


def read_georeference(path: str | Path) -> Georeference:
    with open_with_gdal(path, driver="GTiff") as dataset:
        return Georeference.from_dataset(dataset)


def _densify_ring(ring: list[tuple[float, float]]) -> np.ndarray:
    """Return (n, 2) vertices: those of the axis-parallel ``ring``, and its grid crossings."""
    vertices = [ring[0]]
    for start, end in pairwise(ring):
        is_horizontal = start[1] == end[1]
        axis = 0 if is_horizontal else 1
        low, high = sorted((int(start[axis]), int(end[axis])))
        crossings = range(low - low % _VERTEX_SPACING + _VERTEX_SPACING, high, _VERTEX_SPACING)
        for value in crossings if start[axis] < end[axis] else reversed(crossings):
            vertices.append((value, start[1]) if is_horizontal else (start[0], value))
        vertices.append(end)
    return np.array(vertices, float)
