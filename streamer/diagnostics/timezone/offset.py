"""The result of the offset detector, with its warning and its Prometheus sample."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Annotated
from zoneinfo import ZoneInfo

from streamer.columnar.serialization import SnapshotKey
from streamer.messages import Suggestion, UserMessage
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.model.metric_samples import MetricSamples
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS

# These zones cover every UTC offset in use, with and without daylight saving time. The first match is suggested.
_EXAMPLE_ZONES = """
    UTC America/New_York America/Los_Angeles America/Chicago America/Denver America/Sao_Paulo America/Halifax
    America/St_Johns America/Anchorage America/Adak America/Noronha Pacific/Honolulu Pacific/Marquesas Pacific/Pago_Pago
    Europe/Berlin Europe/London Europe/Athens Europe/Istanbul Atlantic/Cape_Verde Asia/Tehran Asia/Dubai Asia/Kabul
    Asia/Karachi Asia/Kolkata Asia/Kathmandu Asia/Dhaka Asia/Yangon Asia/Jakarta Asia/Shanghai Asia/Tokyo
    Australia/Sydney Australia/Brisbane Australia/Adelaide Australia/Darwin Australia/Lord_Howe Australia/Eucla
    Pacific/Auckland Pacific/Noumea Pacific/Fiji Pacific/Chatham Pacific/Apia Pacific/Kiritimati
"""
_SERIES_NAME = "zone_offset_seconds"


@dataclass(frozen=True)
class ZoneOffset:
    """A constant difference between the two streams' timestamps."""

    stream: str  # The stream whose timestamps have no zone. If neither has one, this is the recommendations.
    lead_ms: Annotated[int, SnapshotKey("ahead")]  # The lead of `stream` over the other stream.
    # The UTC offset of the stream's local time, such as UTC+05:30, and the name of a zone with that offset. Both are
    # empty if neither stream has a zone.
    utc_offset: str
    example_zone: Annotated[str, SnapshotKey("example")]
    is_repaired: bool  # Whether the wrong timestamps are replaced by correct ones from the Kafka records.

    @property
    def warning(self) -> UserMessage:
        hours, minutes = divmod(abs(self.lead_ms) // MINUTE_MS, HOUR_MS // MINUTE_MS)
        duration = " ".join(f"{number} {unit}" for number, unit in ((hours, "h"), (minutes, "min")) if number)
        direction = "ahead of" if self.lead_ms > 0 else "behind"
        other_stream = INTERACTIONS if self.stream == RECOMMENDATIONS else RECOMMENDATIONS
        effect = "but the Kafka record timestamps are used instead" if self.is_repaired else "so the metrics are wrong"
        finding = f"the {self.stream} are {duration} {direction} the {other_stream}, {effect}"
        if not self.example_zone:
            return UserMessage(
                f"{finding}. Neither stream's timestamps have a zone, and input_timezone applies to both: "
                "make one producer write its zone, and set input_timezone to the zone of the other"
            )
        return UserMessage(
            t"{finding}. Their timestamps have no zone, and seem to be at {self.utc_offset}: give their producer's "
            t"zone, as in {Suggestion('input_timezone', self.example_zone)}"
        )

    def build_metric_samples(self) -> MetricSamples:
        labels = self.stream, self.utc_offset, self.example_zone, str(self.is_repaired).lower()
        return {_SERIES_NAME: {labels: self.lead_ms / SECOND_MS}}


def map_leads_to_zones(reference_zone: tzinfo, timestamp: int) -> dict[int, tuple[str, str]]:
    """Maps each lead, in ms, that a zone has over `reference_zone` at `timestamp` to (UTC offset, zone name)."""
    instant = datetime.fromtimestamp(timestamp / SECOND_MS, UTC)

    def get_utc_offset(zone: tzinfo) -> timedelta:
        return instant.astimezone(zone).utcoffset() or timedelta()

    zone_names = {get_utc_offset(ZoneInfo(name)): name for name in reversed(_EXAMPLE_ZONES.split())}
    reference_offset = get_utc_offset(reference_zone)
    return {
        (utc_offset - reference_offset) // timedelta(milliseconds=1): (str(timezone(utc_offset)), name)
        for utc_offset, name in zone_names.items()
    }
