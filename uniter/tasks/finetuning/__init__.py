"""What all downstream tasks share. Each task is one file in `uniter.tasks`."""
