"""Device code for the indexer's inputs."""
