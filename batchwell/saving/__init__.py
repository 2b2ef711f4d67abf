"""What may be written down, and how: plain values, no secrets, whole files."""
