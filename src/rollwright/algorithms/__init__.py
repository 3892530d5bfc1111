"""What it takes to write a part of the algorithm. The built-in parts go by name: see docs/algorithms.md."""

from rollwright.algorithms.components import RunInfo, needs
from rollwright.algorithms.losses import TokenBatch
from rollwright.algorithms.selection import Selection
from rollwright.algorithms.shaping import Shaped

__all__ = ["RunInfo", "Selection", "Shaped", "TokenBatch", "needs"]
