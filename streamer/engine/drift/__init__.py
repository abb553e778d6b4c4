"""Drift detection: decides whether each monitored metric of each segment has left its expected range.

A *series* is one metric of one segment, or of all models together. An extra series, the *population*, tracks the number
of users. Decisions are made at whole minutes of event time, so they depend neither on batch sizes nor on restarts.

From a scored list to a verdict:

1. `sampling` keeps the first list of each visit, so that a busy user counts once.
2. `observations` adds each sampled list's metric values to the current minute's accumulator of each series.
3. `weighting` ends the minute: it discounts surges of cold users, and drops minutes that repeat the same few users.
4. `prefix_sums` appends the minute's weighted sums as a *tick*, from which any recent mean and variance can be read.
5. `windows` defines twelve trailing windows, from 3 observations to 24 hours.
6. `comparison` estimates each window's expected value and standard error. The reference is normally the observations
   just before the window, adjusted for the daily and the weekly pattern.
7. `rules` tests each window. A large, sudden change for the worse is *critical*. Any other significant change is a
   *warning*.
8. `incidents` turns the results into state changes and alerts, and `recovery` decides when an incident is over.
   `cause` attributes an incident's change to items, popularity and traffic.
9. `verdicts` reports the state with its value, expected value and band, or the reason why there is no verdict.

`evaluation` is the compiled loop that runs steps 2 to 7. `detector` is the entry point: it calls that loop and runs the
scheduled work. `review` revisits each open incident. Once a day, `baseline` refits each series' level and seasonal
patterns, and `calibration` refits its thresholds to the changes that ordinary days have shown. `ordinary_levels` keeps
the levels to which a fall is not critical, and `chance_falls` bounds runs of outliers. `thresholds` has the minimum
effect sizes below which no rule fires.

A metric that has a value for an empty list, such as `empty_share`, observes every list: `user_buckets` takes the place
of steps 1 and 3. The package `traffic` detects the absence of lists, which no series can.

`series` lists all state of a series, and `saved_series` maps it to a snapshot's keys. `registry` maps segments to
series, `new_models` initializes a new segment from its siblings, `population` handles the number of users and stalls,
and `traces` keeps the points for plots. docs/drift.md describes the method for users.

A name that ends in `_minute` is a time in minutes since the Unix epoch, and one that ends in `_minutes` is a duration.
A *level* is a metric value divided by the daily pattern's factor, that is, a seasonally adjusted value.
A *deviation* is a window's distance from its expected value. A *shift* is the change that an incident reports.
"""
