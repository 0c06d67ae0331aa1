"""What acts in an env: functions, objects and SB3 models."""
