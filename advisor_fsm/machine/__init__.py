"""The tables, the decisions that both drivers share, and carrying those out. All is pure."""
