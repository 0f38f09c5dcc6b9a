"""Where workers find each other. It never carries weight bytes."""
