"""Opens the weight store in a worker."""

from rollwright._weights.shelf import Shelf, ShelfSpec


def open_shelf(spec: ShelfSpec) -> Shelf:
    if spec.kind == "ray":
        from rollwright._runtime.ray.connection import join  # slow to import

        join()
    return spec.open()
