"""Versioned datasets: folders of immutable shards, with a log of commits."""
