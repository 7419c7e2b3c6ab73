"""`--mm-attention-backend twinhull`: vision and audio towers on our encoder attention."""
