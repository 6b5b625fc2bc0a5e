"""The referees that hold both drivers to their promises, and two ways of choosing their moves."""
