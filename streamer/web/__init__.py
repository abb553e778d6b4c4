"""The HTTP interface: Prometheus series, health probes, the JSON API and the web page."""
