"""The engine: steps of events go in, and scores and reports come out. It does no I/O and reads no clock.

Other packages use the class in engine.py, with the plain data in streamer.model.
"""
