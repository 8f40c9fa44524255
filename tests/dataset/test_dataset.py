"""What each call on a dataset does."""

import pytest

from tests.dataset.support import life_cycle


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_life_cycle(store, compression):
    life_cycle(store, compression=compression)
