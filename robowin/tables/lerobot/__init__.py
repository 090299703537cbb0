"""LeRobot's formats, read and written."""
