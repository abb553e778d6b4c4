"""The detection rules, one per module, each with its own constants.

| Rule | Fires when | Opens |
|---|---|---|
| `critical` | a window's mean is far below its reference | a critical incident, even during a warning |
| `serving` | lists have become empty or short; replaces `critical` for those two metrics | the same |
| `large_move` | a metric of `drift_page_metrics` has moved far; replaces `critical` for it | the same |
| `warning` | a window's mean is outside the range that the seasonal patterns explain | a warning |
| `bounds` | the mean is below `drift_floor` or above `drift_ceiling` | an incident of the metric's highest severity |

All but `bounds` compute limits for one window, and drive the series' `state`. `bounds` is an independent condition
with its own flags, which makes it the model for a further rule:

1. Add its per-metric parameters to `thresholds.MetricThresholds`, and its flag and event to `series`. A new field is
   saved under its own name, and is 0 after restoring an older snapshot.
2. Write a kernel helper that updates the flag, and sets `pending_event` when the flag changes. Call it from
   `evaluation._apply_rules`.
3. Let `incidents._get_alert_condition` read the flag, and `IncidentManager.close` clear it.
4. Add the rule to the reference implementation in tests/drift/.
"""
