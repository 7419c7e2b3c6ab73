"""Vision and audio towers on `encoder_attention`."""
