"""A reference implementation of visit sampling and of each minute's weights. It imports nothing from streamer."""

from collections import defaultdict

import numpy as np

from tests.drift.naive_series import MINUTES_PER_HOUR

MINUTE_MS = 60_000


def sample_rows_by_minute(lists, start_timestamp, segment=None):
    """Returns the rows that start a visit, and those of follow-ups, by the end of the minute in which they count."""
    times_by_visit = {}
    visit_rows = defaultdict(list)
    follow_up_rows = defaultdict(list)
    keys = np.column_stack([lists["time"], lists["user"], lists["segment"]]).tolist()
    for row, (time, user, row_segment) in enumerate(keys):
        if segment not in (None, row_segment):
            continue
        visit_times = times_by_visit.get((user, row_segment))
        end_minute = (start_timestamp + time) // MINUTE_MS + 1
        if not visit_times or time - visit_times[0] >= 15 * MINUTE_MS:
            times_by_visit[user, row_segment] = [time]
            visit_rows[end_minute].append(row)
        elif len(visit_times) <= 4:
            visit_times.append(time)
            follow_up_rows[end_minute].append(row)
    return visit_rows, follow_up_rows


def drop_same_user_minutes(lists, visit_rows):
    """Drops each minute whose few users are those of the two minutes before it."""
    kept_rows = {}
    checksums = []
    for minute, rows in visit_rows.items():
        checksum = len(rows), sum(lists["user"][rows] % 32)
        if len(rows) > 3 or checksums[-2:] != [checksum] * 2:
            kept_rows[minute] = rows
        checksums.append(checksum)
    return kept_rows


def compute_weighted_sums(lists, metric, visit_rows, follow_up_rows=None):
    """Returns each minute's weighted count and sum of `metric`. Only feedback metrics have `follow_up_rows`."""
    sums_by_minute = {}
    mean_visit_count = 0
    mean_cold_count = 0
    for minute_index, (minute, rows) in enumerate(drop_same_user_minutes(lists, visit_rows).items()):
        warm_values = [lists[metric][row] for row in rows if not lists["strange_users"][row]]
        cold_values = [lists[metric][row] for row in rows if lists["strange_users"][row]]
        follow_up_values = [lists[metric][row] for row in (follow_up_rows or {}).get(minute, ())]
        warm_count = len(warm_values)
        cold_count = len(cold_values)
        if minute_index >= MINUTES_PER_HOUR and cold_count > 2 * mean_cold_count + 3:
            proportional_count = warm_count * mean_cold_count / max(mean_visit_count - mean_cold_count, 1e-9)
            cold_count = min(cold_count, max(mean_cold_count, proportional_count, mean_visit_count - warm_count))
        visit_count = warm_count + cold_count
        follow_up_count = min(len(follow_up_values), 3 * visit_count)

        sample_size = min(minute_index + 1, MINUTES_PER_HOUR)
        mean_visit_count += (visit_count - mean_visit_count) / sample_size
        mean_cold_count += (cold_count - mean_cold_count) / sample_size
        if visit_count:
            kinds = [(warm_count, warm_values), (cold_count, cold_values), (follow_up_count, follow_up_values)]
            value_sum = sum(count * sum(values) / len(values) for count, values in kinds if values)
            sums_by_minute[minute] = visit_count + follow_up_count, float(value_sum)
    return sums_by_minute
