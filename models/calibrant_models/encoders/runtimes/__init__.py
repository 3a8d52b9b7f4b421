"""The libraries that run an encoder."""
