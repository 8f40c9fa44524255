"""CSV and JSON Lines to Examples, in two passes: the first finds one type for each column, and the second encodes."""
