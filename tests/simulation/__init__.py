"""Drives the engine's real transitions through seeded fault schedules, with a virtual clock and no Spark."""
