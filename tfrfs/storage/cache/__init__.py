"""The local cache behind `cache=`. docs/format.md specifies its files."""
