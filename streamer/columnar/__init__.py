"""Column types, hashes and compiler support that every layer builds on."""
