"""Monitors `traffic`: the lists per minute of all models together, for each value of the other labels.

A series is evaluated only when it has observations, so it cannot detect their absence. Traffic therefore has its own
state, and is evaluated at every minute of event time.

1. `counts` keeps the lists of each *traffic group*, and all events of the site, for each minute of 15 days.
2. `silence` is the rule: a group is silent for far longer than on earlier days, while the site has other events.
3. `handover` recognizes traffic that has moved to other labels, which is no incident.
4. `evaluation` is the compiled loop over minutes, and `verdicts` reports the rate and its expected value.
5. `monitor` is the entry point. It maps segments to groups, and manages the incidents.
"""
