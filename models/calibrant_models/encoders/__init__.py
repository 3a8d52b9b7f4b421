"""From text to a pooled embedding, on each kind of hardware."""
