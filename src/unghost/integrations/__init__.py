"""Ways in for agent frameworks. Each module imports its framework, so nothing here is imported by `unghost`."""
