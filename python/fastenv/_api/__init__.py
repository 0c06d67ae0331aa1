"""The public batch classes. They translate calls for the engine, and never step."""
