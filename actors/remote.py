"""The Remote protocol: an agent that runs in another system."""

from typing import Protocol


class Remote(Protocol):
    pass
