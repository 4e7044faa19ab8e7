"""What `uniter check` looks for, and the quick part of it that every run starts with."""
