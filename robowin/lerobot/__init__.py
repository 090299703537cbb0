"""The drop-in for LeRobot's dataset class, and the hook into its trainer."""
