"""The state that interactions build up: a user store, and item stores that follow its change log."""
