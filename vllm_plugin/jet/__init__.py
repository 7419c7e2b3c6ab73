"""Jet-Nemotron as a vLLM model."""
