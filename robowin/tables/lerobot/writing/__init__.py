"""A frame table written as LeRobot v3.0."""
