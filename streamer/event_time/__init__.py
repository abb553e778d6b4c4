"""Orders events by event time, as specified in docs/time.md. Does no I/O and reads no clock.

1. producer_clocks.py corrects the record timestamps of a producer with clock skew.
2. watermark.py computes a target for the watermark from the partitions' progress, which progress.py tracks.
3. reorder_buffer.py holds events until the watermark passes them, and handles late events.
4. list_assembly.py joins the fragments of a list as they leave the buffer.
"""
