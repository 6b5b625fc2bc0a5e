"""The tables, and the decisions that both drivers share. All of it is pure."""
