"""Carries out the scheduler's commands: processes, pipes, timers and memory readings."""
