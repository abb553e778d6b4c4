"""All communication with Kafka. The clients run on a dedicated event loop thread, behind thread-safe calls."""
