"""What every operator shares: dispatch, argument checks, device facts and settings."""
