"""Generation as a service: one protocol, and the engines behind it."""
