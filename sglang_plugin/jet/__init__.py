"""Jet-Nemotron, in place of SGLang's own."""
