"""The observers that can run an attack."""

from typing import Literal

Observer = Literal["service", "model", "participant", "server"]


def get_included_observers(observer: Observer) -> tuple[Observer, ...]:
    """Return the observers whose attacks `observer` can run, including itself.

    Every observer except `service` has the final weights, and so includes `model`.
    """
    return (observer,) if observer == "service" else ("model", observer)
