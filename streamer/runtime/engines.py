"""Builds an engine with the inputs that the settings name: the custom metrics and the catalogue."""

from collections.abc import Callable, Collection

from streamer.engine.engine import Engine
from streamer.engine.shards import ALL_SHARDS
from streamer.formats.catalogue import read_file
from streamer.model.events import CatalogueEntries
from streamer.runtime.plugins import load_custom_formulas
from streamer.runtime.resources import get_address_space_bytes
from streamer.settings import Settings

# It takes the settings and the names of the catalogue columns that the metrics read.
type CatalogueReader = Callable[[Settings, Collection[str]], CatalogueEntries | None]


def build_engine(
    settings: Settings,
    *,
    read_catalogue: CatalogueReader = read_file,
    aggregates: bool = True,
    item_scores: bool = False,
    shards: frozenset[int] = ALL_SHARDS,
) -> Engine:
    """By default the catalogue is the file in the `catalogue` setting. The other options are those of Engine."""
    engine = Engine(
        settings,
        load_custom_formulas(settings),
        aggregates=aggregates,
        item_scores=item_scores,
        address_space=get_address_space_bytes(settings),
        shards=shards,
    )
    if entries := read_catalogue(settings, engine.plan.catalogue_columns):
        engine.update_catalogue(entries)
    return engine
