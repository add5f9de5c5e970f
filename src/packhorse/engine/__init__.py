"""Scheduling, sampling and the step that joins them to a back end."""
