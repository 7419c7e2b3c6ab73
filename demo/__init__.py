"""`python -m demo`: serves a few small models through an engine with twinhull installed."""
