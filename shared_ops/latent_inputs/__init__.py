"""What sparse MLA attends with: absorbed and turned queries, and the cache's new rows."""
