"""A list of messages: what follows from it, and how it may be edited."""
