"""Joins each served list with the interactions that follow it.

A list is *open* while it waits for feedback. It then *settles*, and the metrics that need feedback are computed. An
interaction *credits* a list if it counts as feedback on that list. Start with feedback.py, which has the life cycle of
a list, and credits.py, which has the rules for crediting.
"""
