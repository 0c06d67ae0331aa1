"""The order of requests, one record per env, the scheduler, rebuilding and episode events."""
