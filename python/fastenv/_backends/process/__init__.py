"""Worker processes on this machine, and their supervisor."""
