"""What the API's JSON means."""
