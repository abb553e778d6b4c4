"""Simulates the traffic of a shop from a random seed. Incidents can be added to it."""

from streamer.simulator.generator import EVENT_TYPES, Simulator, encode_messages
from streamer.simulator.incidents import (
    BestsellerFallback,
    Crawler,
    Decay,
    Echo,
    FallbackTraffic,
    FewerClicks,
    Incident,
    NoveltyShift,
    Rename,
    Stall,
)
from streamer.simulator.traffic_profile import MODELS, Recommender, TrafficProfile

__all__ = [
    "EVENT_TYPES",
    "MODELS",
    "BestsellerFallback",
    "Crawler",
    "Decay",
    "Echo",
    "FallbackTraffic",
    "FewerClicks",
    "Incident",
    "NoveltyShift",
    "Recommender",
    "Rename",
    "Simulator",
    "Stall",
    "TrafficProfile",
    "encode_messages",
]
