"""Prints results in the form in which the documentation quotes them."""


def print_row(*cells: object) -> None:
    """Prints one row of a Markdown table, flushed so that a long benchmark shows its progress."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
