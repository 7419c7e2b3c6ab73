"""Jet-Nemotron: the mixer and the checkpoint loader that both engines use."""
