"""Bidirectional attention over packed segments, for vision and audio towers."""
