"""The incidents that can be simulated. Each lasts from `start` until `end`, in epoch milliseconds."""

from dataclasses import KW_ONLY, dataclass

from streamer.columnar.columns import Array
from streamer.model.events import MAX_TIMESTAMP
from streamer.settings.values import MINUTE_MS


@dataclass(frozen=True)
class Incident:
    start: int
    _: KW_ONLY
    end: int = MAX_TIMESTAMP
    model: str | None = None  # The model's name before any Rename. None means all models.

    def is_active(self, time: Array) -> Array:
        return (time >= self.start) & (time < self.end)


@dataclass(frozen=True)
class BestsellerFallback(Incident):
    """A share of the model's lists hold only bestsellers. They are still logged under the model's name."""

    share: float = 1


@dataclass(frozen=True)
class FallbackTraffic(BestsellerFallback):
    """Like BestsellerFallback, but those lists are logged under the model `fallback`."""


@dataclass(frozen=True)
class NoveltyShift(Incident):
    """Novelty changes by about `change`: −0.1 is a drop of 10%. It changes less if most users know the items."""

    change: float


@dataclass(frozen=True)
class Decay(Incident):
    """Novelty falls by about the share `per_day` each day."""

    per_day: float = 0.01


@dataclass(frozen=True)
class Echo(Incident):
    """Half of each list is items that the user has just viewed. Unexpectedness falls by about half."""


@dataclass(frozen=True)
class FewerClicks(Incident):
    """Only a share of the clicks happen. Serendipity falls to about the same share."""

    share: float = 0.5


@dataclass(frozen=True)
class Crawler(Incident):
    """New users look at one item each, until there are about `factor` times as many users."""

    factor: float = 2
    duration_ms: int = 20 * MINUTE_MS


@dataclass(frozen=True)
class Rename(Incident):
    """The model is logged under a new name."""

    name: str


@dataclass(frozen=True)
class Stall(Incident):
    """No interaction is logged."""
