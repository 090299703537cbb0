"""Tables written as LeRobot v3.0."""
