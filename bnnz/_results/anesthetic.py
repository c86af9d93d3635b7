"""Export a nested sampling run to anesthetic."""

from typing import Any

import numpy as np

from bnnz._core.errors import needing_extra
from bnnz._diagnostics.contours import Contours


def to_anesthetic(points: dict[str, np.ndarray], contours: Contours) -> Any:
    """`anesthetic.NestedSamples`, with one column for each entry of each site."""
    with needing_extra("anesthetic", "to_anesthetic"):
        import anesthetic  # only on request: importing it patches pandas
    columns = [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, values in points.items()
        for index in np.ndindex(values.shape[1:])
    ]
    # anesthetic drops a point whose likelihood is not above its birth contour. If some points have
    # zero likelihood, first birth contours of minus infinity would drop them, so in that case those
    # contours stay NaN.
    birth = contours.birth
    if contours.death[0] > -np.inf:
        birth = np.where(np.isnan(birth), -np.inf, birth)
    return anesthetic.NestedSamples(
        np.concatenate([values.reshape(len(values), -1) for values in points.values()], axis=1),
        columns=columns,
        logL=contours.death,
        logL_birth=birth,
        logzero=-np.inf,
    )
