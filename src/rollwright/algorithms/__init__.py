"""The seven replaceable components of the algorithm. Settings choose the built-in ones by name: see docs/algorithms.md.

In the order in which a training step uses them:

- `selection`: which example comes next and how many episodes it gets; and the filters that reject a group.
- `shaping`: changes to rewards that only the gradient sees.
- `advantages`: from rewards to advantages, with `grouping`, which splits episodes by player and turn and normalises.
- `replay`: which groups make up a step's updates.
- `losses`: each token's loss, and the weights on it.

`components` has what they all share, and `algorithm` puts them together. No file here imports torch.
"""

from rollwright.algorithms.components import RunInfo, needs
from rollwright.algorithms.losses import TokenBatch
from rollwright.algorithms.selection import Selection
from rollwright.algorithms.shaping import Shaped
from rollwright.utils.tally import log

__all__ = ["RunInfo", "Selection", "Shaped", "TokenBatch", "log", "needs"]
