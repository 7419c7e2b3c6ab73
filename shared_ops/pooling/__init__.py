"""Gated pooling of groups of tokens, with the open group carried between steps."""
