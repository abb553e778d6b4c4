"""`streamer check` shows how a sample of the input is read, and which settings to change."""
