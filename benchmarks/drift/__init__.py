"""Measures the detection delay and false alert rate of drift detection, on simulated traffic and on real logs."""
