"""The one thing that a network may tell the samplers: which weights belong to each hidden unit."""

import abc
from typing import Any, NamedTuple


class HiddenLayer(NamedTuple):
    """The sites of a layer whose units can be permuted, with no change in prior or likelihood.

    Attributes:
        incoming: The sites that define the units' values. Their first axis counts the units.
        outgoing: The site through which the units act. Its last axis counts them.
        scales: Any sites that hold one hyperparameter for each unit.
        has_signs: Whether a unit's incoming and outgoing weights may also change sign together.
    """

    incoming: tuple[str, ...]
    outgoing: str
    scales: tuple[str, ...]
    has_signs: bool


class Layered(abc.ABC):
    """A model that knows its hidden units."""

    @abc.abstractmethod
    def _hidden_layers(self) -> list[HiddenLayer]:
        """See `hidden_layers`."""


def hidden_layers(model: Any) -> list[HiddenLayer]:
    """Those of a model, from its inputs onward. The list is empty if they are unknown."""
    return model._hidden_layers() if isinstance(model, Layered) else []
