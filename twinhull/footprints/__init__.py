"""What each model family keeps on a GPU, as `plan` and `state` count it. One file a family."""
