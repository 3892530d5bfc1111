"""Runs the workers on a Ray cluster. Ray itself is imported only when it is used."""

from rollwright._runtime.ray.places import RayPlaces

__all__ = ["RayPlaces"]
