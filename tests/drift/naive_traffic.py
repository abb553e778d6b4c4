"""A slow, direct implementation of the rule on traffic in docs/drift.md. It imports nothing from streamer.

It keeps the counts of every minute, and scans them again whenever it needs them.
"""

from collections import Counter
from itertools import groupby
from statistics import mean

DAY = 1440  # All times are in minutes.
MARGIN = 90
WINDOWS = (15, 20, 25, 30, 45, 60, 90, 120, 180, 240, 360, 480, 720)


class NaiveTraffic:
    def __init__(self, list_minutes_by_group, interaction_minutes, excluded_days=()):
        """A group is the tuple of its label values, without those of the rollout labels."""
        self.lists = {group: Counter(minutes) for group, minutes in list_minutes_by_group.items()}
        self.events = sum(self.lists.values(), Counter(interaction_minutes))
        self.excluded_days = excluded_days
        self.outage_minutes = set()  # of the group whose alerts are being listed

    def list_alerts(self, group, end_minute):
        """Returns the minute and the transition of each alert of `group`."""
        alerts = []
        history_start = silence_start = incident_window = None
        resumed_count = outage_start = 0
        self.outage_minutes = set()
        for minute in range(min(self.lists[group]), end_minute):
            now = minute + 1
            if self.lists[group][minute]:
                history_start = history_start or minute
                if incident_window:
                    resumed_count = 1 if minute - silence_start >= incident_window else resumed_count + 1
                    if resumed_count == 3:
                        alerts.append((now, "resolved"))
                        self.outage_minutes.update(range(outage_start, now))
                        incident_window = None
                silence_start = now
            elif history_start and not incident_window:
                due_windows = (window for window in WINDOWS if (now - silence_start) % window == 0)
                windows = (
                    window for window in due_windows if self.is_unexpected(group, now - window, now, history_start)
                )
                window = next(windows, None)
                if window and self.has_handed_over(group, now - window, now):
                    history_start = None
                elif window:
                    alerts.append((now, "critical"))
                    incident_window = window
                    outage_start = silence_start
                    resumed_count = 0
        return alerts

    def measure_longest_silence(self, group, start, end):
        """Returns the most missed minutes, and the most events, of any silence from `start` up to `end`."""
        runs = groupby(range(start, end), key=lambda minute: self.lists[group][minute] > 0)
        silences = [
            [self.events[minute] for minute in run if minute not in self.outage_minutes]
            for has_lists, run in runs
            if not has_lists
        ]
        missed_counts = [len(events) - events.count(0) for events in silences]
        return max(missed_counts, default=0), max(map(sum, silences), default=0)

    def count_active_minutes(self, counts, start, end):
        return sum(counts[minute] > 0 and minute not in self.outage_minutes for minute in range(start, end))

    def is_unexpected(self, group, start, end, history_start):
        missed_count, event_count = self.measure_longest_silence(group, start, end)
        if missed_count < 10:
            return False

        def is_supported(offset, margin_before=MARGIN, margin_after=MARGIN):
            active_count = self.count_active_minutes(self.lists[group], start - offset, end - offset)
            if active_count < 3:
                return False
            longest = self.measure_longest_silence(group, start - offset - margin_before, end - offset + margin_after)
            return missed_count >= 3 * (longest[0] + 1) and event_count >= 3 * longest[1]

        def is_known(days_ago):
            site_active_count = self.count_active_minutes(self.events, start - days_ago * DAY, end - days_ago * DAY)
            is_excluded = start // DAY - days_ago in self.excluded_days
            return start - days_ago * DAY - MARGIN >= history_start and not is_excluded and site_active_count >= 3

        known_days = list(filter(is_known, range(1, 15)))
        same_weekdays = [days_ago for days_ago in known_days if days_ago % 7 == 0]
        if same_weekdays and not any(is_supported(days_ago * DAY) for days_ago in same_weekdays):
            return False
        if not same_weekdays and not is_supported(end - start, margin_before=2 * MARGIN, margin_after=0):
            return False
        return bool(known_days) and mean(is_supported(days_ago * DAY) for days_ago in known_days) >= 0.6

    def get_rate(self, group, start, end):
        return sum(self.lists[group][minute] for minute in range(start, end)) / (end - start)

    def has_handed_over(self, group, start, end):
        offset = next(days * DAY for days in range(1, 15) if self.get_rate(group, start - days * DAY, end - days * DAY))
        earlier_range = (start - offset - MARGIN, end - offset + MARGIN)
        missing_rate = self.get_rate(group, *earlier_range)
        for other in self.lists:
            is_neighbor = sum(value != other_value for value, other_value in zip(group, other, strict=True)) == 1
            previous_rate = self.get_rate(other, *earlier_range)
            rate = self.get_rate(other, start, end)
            has_grown = rate >= 1.5 * previous_rate and rate >= previous_rate + missing_rate / 4
            is_recent = min(self.lists[other]) >= max(min(self.lists[group]) + DAY, end - 14 * DAY)
            if is_neighbor and has_grown and (is_recent or not previous_rate):
                return True
        return False

    def find_replacement_minute(self, new_group, old_group):
        """Returns the first minute at which `new_group` counts as having replaced `old_group`, or None."""
        first_minute = min(self.lists[new_group])
        for now in range(first_minute + 1, first_minute + 60):
            silence_start = 1 + max(minute for minute in self.lists[old_group] if minute < now)
            active_minutes = [minute for minute in range(now - 4 * DAY, now) if self.events[minute]]
            silent_minutes = [minute for minute in active_minutes if minute >= silence_start]
            reference = [minute for minute in active_minutes if minute < min(silence_start, first_minute)][-60:]
            runs = groupby(reference, key=lambda minute: self.lists[old_group][minute] > 0)
            longest_gap = max((len(list(run)) for has_lists, run in runs if not has_lists), default=0)
            missing_count = sum(self.lists[old_group][minute] for minute in reference) / 60 * len(silent_minutes)
            moved_count = sum(self.lists[new_group][minute] for minute in silent_minutes)
            is_long = 3 <= len(silent_minutes) <= 60 and len(silent_minutes) > 2 * longest_gap
            if is_long and missing_count >= 12 and moved_count >= missing_count / 4:
                return now
        return None
