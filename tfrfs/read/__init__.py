"""Records out: as a stream, and by number."""
