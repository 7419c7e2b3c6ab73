"""What the indexer scores: its queries and keys, normed, turned and rounded to e4m3."""
