"""Number formats and checkpoint layouts."""
