"""The field mapping: where each field is in a message, and which messages belong to each stream."""
