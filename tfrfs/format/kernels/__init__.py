"""Loops over the Example wire format, compiled by Numba, for both rows and columns. Needs the extra `tfrfs[arrow]`."""
