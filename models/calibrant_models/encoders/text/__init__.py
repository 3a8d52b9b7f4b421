"""From a narrative to token ids."""
