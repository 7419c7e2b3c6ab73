"""Rope on the last channels of each head, with the norm before it and its inverse."""
