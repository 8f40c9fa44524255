"""Records in: the writers, packing and copying, and the commit protocol."""
