"""CSV and JSON Lines to Examples, with one type for each column."""
