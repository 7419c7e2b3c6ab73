"""The parts of `twinhull plan`: cards, weight bytes, layouts and server commands."""
