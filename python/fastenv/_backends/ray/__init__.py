"""Workers on a Ray cluster: each actor relays to ordinary workers on its own node."""
