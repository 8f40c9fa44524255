"""Where an index lives, whether it belongs to its shard, and how one is built."""
